"""An Ollama server of the tests' own, on a free local port, with its own models and no cloud."""

import http.client
import json
import os
import signal
import socket
import subprocess
import time


class Ollama:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"HOME": folder, "OLLAMA_MODELS": folder / "models", "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": 1}
        self.environment = os.environ | {key: str(value) for key, value in own.items()}
        self.log = folder / "server.log"
        with open(self.log, "w") as log:
            # In a process group of its own, as its runners would outlive it.
            self.server = subprocess.Popen(
                ["ollama", "serve"], env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        for _ in range(600):
            assert self.server.poll() is None, self.log.read_text()
            if f"Listening on {self.host}" in self.log.read_text():
                return
            time.sleep(0.1)
        self.stop()
        raise TimeoutError(self.log.read_text())

    def stop(self):
        os.killpg(self.server.pid, signal.SIGKILL)
        self.server.wait()

    def create(self, modelfile):
        """Returns the name of the model, which replaces the one before."""
        for command in (["stop", "tried"], ["create", "tried", "-f", modelfile]):
            done = subprocess.run(["ollama", *command], env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return "tried"

    def ask(self, route, model, tokens=1, **request):
        """Greedy, and otherwise as the Modelfile says."""
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        connection = http.client.HTTPConnection(self.host, timeout=120)
        body = request | {"model": model, "stream": False, "options": options}
        connection.request("POST", f"/api/{route}", json.dumps(body))
        return json.load(connection.getresponse())
