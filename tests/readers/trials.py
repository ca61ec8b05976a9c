"""Each reader, called as its users call it. A trial returns what the table of docs/export.md says.

"Yes" is our result, "Wrong" is another with no error, and "No" is an error, from the export or from the reader.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import tapeformer

TOKENS = 12  # written after each prompt


class Subject:
    """A briefly trained model, and a prompt that nearly fills its context."""

    def __init__(self, folder, text):
        self.folder, self.model = folder, tapeformer.load(folder / "run", {"train.threads": 1}, quiet=True)
        self.family = self.model.config["model.family"]
        room = min(self.model.config["model.context"] - TOKENS - 2, 100)
        while len(self.model.encode(text)) > room:
            text = text[:-1]
        self.prompt = text.rstrip()
        self.ids = self.model.encode(self.prompt)

    def export(self, file_format, **options):
        out = self.folder / f"model.{file_format}"
        return str(tapeformer.export(self.model, file_format, out, quiet=True, **options))

    def greedy(self, prompt):
        return self.model.generate(prompt, TOKENS, temperature=0)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def verdict(**checks):
    """Each check is our result, theirs and, for numbers, how far apart they may be."""
    agrees = True
    for name, (ours, theirs, *allowed) in checks.items():
        if allowed:
            gap = np.abs(np.array(ours) - np.array(theirs)).max()
            print(f"{name}: off by {gap:.1e}")
            agrees &= bool(gap <= allowed[0])
        elif ours != theirs:
            print(f"{name}: {theirs!r} for our {ours!r}")
            agrees = False
    return "Yes" if agrees else "Wrong"


def llama_cpp(subject, _):
    file = subject.export("gguf")

    def write(tokens):
        command = ["llama-completion", "-m", file, "-p", subject.prompt, "-n", str(tokens), "--temp", "0", "-t", "1"]
        done = subprocess.run([*command, "-no-cnv", "--offline"], capture_output=True, stdin=subprocess.DEVNULL)
        return done.returncode, done.stdout.decode(errors="replace").rstrip()

    ours = (subject.prompt + subject.greedy(subject.prompt)).rstrip()
    for _ in range(10):  # it can exit before its logging thread has printed all the text
        theirs = write(TOKENS)
        if len(theirs[1]) >= len(ours):
            break
    return verdict(text=((0, ours), theirs), past_the_context=(0, write(600)[0]))


def ollama(subject, server):
    subject.export("gguf")
    name = server.create(subject.folder / "model.Modelfile")
    reply = server.ask("generate", name, TOKENS, prompt=subject.prompt, logprobs=True, top_logprobs=5)
    ours = np.sort(subject.model.logits(subject.ids)[0, -1])[::-1][:5]
    theirs = np.array([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]])
    return verdict(
        count=(len(subject.ids), reply["prompt_eval_count"]),
        text=(subject.greedy(subject.prompt), reply["response"]),
        gaps_between_logits=(ours - ours[0], theirs - theirs[0], 5e-3),  # its cache is in f16
    )


def mlx_lm(subject, _, logits_only=False):
    import mlx.core
    import mlx_lm

    model, tokenizer = mlx_lm.load(subject.export("hf"))
    logits = (subject.model.logits(subject.ids), np.array(model(mlx.core.array([subject.ids])))[0], 2e-3)
    if logits_only:
        return verdict(logits=logits)
    # Its stream of text drops a first space.
    text = mlx_lm.generate(model, tokenizer, subject.prompt, max_tokens=TOKENS)
    return verdict(
        ids=(subject.ids, tokenizer.encode(subject.prompt)),
        logits=logits,
        text=(subject.greedy(subject.prompt).strip(), text.strip()),
    )


def ctranslate2(subject, _, logits_only=False):
    import ctranslate2
    import transformers

    folder = subject.export("hf")
    converted = ctranslate2.converters.TransformersConverter(folder).convert(str(subject.folder / "ct2"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(subject.prompt)
    tokens = tokenizer.convert_ids_to_tokens(ids)
    if subject.family == "encoder_decoder":
        start = json.loads((subject.folder / "model.hf/config.json").read_text())["decoder_start_token_id"]
        scored = ctranslate2.Translator(converted, intra_threads=1).score_batch([tokens], [tokens[:5]])[0]
        ours = log_softmax(subject.model.logits(ids, decoder_ids=[start, *ids[:4]])[0])
        return verdict(log_probabilities=(ours[range(5), ids[:5]], scored.log_probs[:5], 2e-3))
    generator = ctranslate2.Generator(converted, intra_threads=1)
    logits = (subject.model.logits(subject.ids), np.array(generator.forward_batch([ids]))[0], 2e-3)
    if logits_only:
        return verdict(logits=logits)
    written = generator.generate_batch([tokens], max_length=TOKENS, include_prompt_in_result=False)
    return verdict(logits=logits, greedy=(subject.greedy(subject.ids), written[0].sequences_ids[0]))


def documented_bits_per_byte(model, texts, is_char):
    """Runs the code that docs/export.md gives for it."""
    page = (Path(__file__).resolve().parents[2] / "docs/export.md").read_text(encoding="utf-8")
    code = page.split("### Bits per byte in lm-eval")[1].split("```")[1].removeprefix("python")
    names = {"model": model, "texts": texts}
    exec(code.replace("<|endoftext|>", r"\n") if is_char else code, names)
    return names["bits_per_byte"]


def lm_eval(subject, _):
    import lm_eval
    import transformers
    from lm_eval.tasks import TaskManager

    folder = subject.export("hf")
    (subject.folder / "rows.jsonl").write_text(json.dumps({"text": subject.prompt}) + "\n")
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(subject.folder / "rows.jsonl")},
            "cache_dir": str(subject.folder / "cache"),
        },
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (subject.folder / "own.yaml").write_text(json.dumps(task))
    options = {"pretrained": folder, "trust_remote_code": True}
    if transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True).bos_token_id is None:
        options["prefix_token_id"] = subject.model.encode("\n")[0]
    manager = TaskManager(include_path=str(subject.folder), include_defaults=False)
    results = lm_eval.simple_evaluate("hf", options, tasks=["own"], device="cpu", task_manager=manager)
    ours = documented_bits_per_byte(subject.model, [subject.prompt], is_char="prefix_token_id" in options)
    found = verdict(bits_per_byte=(ours, results["results"]["own"]["bits_per_byte,none"], 1e-4))
    return "With `prefix_token_id`" if found == "Yes" and "prefix_token_id" in options else found


def genai(subject, _):
    import onnxruntime_genai

    folder = subject.folder / "genai"
    tapeformer.export(subject.model, "onnx", folder / "model.onnx", kv_cache=True, quiet=True)
    model = onnxruntime_genai.Model(str(folder))
    reads_text = (folder / "tokenizer.json").exists()
    ids = onnxruntime_genai.Tokenizer(model).encode(subject.prompt).tolist() if reads_text else subject.ids
    settings = onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(ids) + TOKENS, do_sample=False)
    generator = onnxruntime_genai.Generator(model, settings)
    generator.append_tokens(ids)
    ours = subject.model.logits(subject.ids)[0, -1]
    theirs = np.array(generator.get_logits()).ravel()[: len(ours)]
    while not generator.is_done():
        generator.generate_next_token()
    greedy = (subject.ids + subject.greedy(subject.ids), generator.get_sequence(0).tolist())
    found = verdict(logits=(ours, theirs, 2e-3), greedy=greedy)
    return "From ids" if found == "Yes" and not reads_text else found


TRIALS = {
    "llama.cpp": llama_cpp,
    "Ollama": ollama,
    "mlx-lm": mlx_lm,
    "CTranslate2": ctranslate2,
    "lm-eval": lm_eval,
    "ONNX Runtime GenAI": genai,
}
