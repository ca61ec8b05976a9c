"""One sequence's logits and ids from the program, and from each outside tool."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from conftest import run, tapeformer

EXACT = ["-t", "1", "--offline", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]


def listed(ids):
    return ",".join(map(str, ids))


def our_logits(model, scratch, ids, decoder_ids=None, *options):
    more = ["--decoder-ids", listed(decoder_ids)] if decoder_ids else []
    tapeformer("logits", model, "--ids", listed(ids), *more, *options, "--out", scratch / "logits.npy")
    return np.load(scratch / "logits.npy")


def our_ids(model, scratch, text):
    (scratch / "text.txt").write_text(text, encoding="utf-8")
    return json.loads(tapeformer("tokenize", model, "--file", scratch / "text.txt"))


def load_transformers(folder, complete=True):
    own = {"trust_remote_code": (Path(folder) / "modeling_tapeformer.py").exists()}
    config = transformers.AutoConfig.from_pretrained(folder, **own)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    is_encoder = config.model_type == "bert" or config.architectures == ["TapeformerForMaskedLM"]
    auto = transformers.AutoModelForMaskedLM if is_encoder else auto
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **own)
    assert not complete or not any(info.values()), info
    return model.eval()


def transformers_logits(model, ids, decoder_ids=None):
    more = {"decoder_input_ids": torch.tensor([decoder_ids])} if decoder_ids else {}
    with torch.no_grad():
        return model(torch.tensor([ids]), **more).logits[0].numpy()


def onnx_logits(file, **inputs):
    session = onnxruntime.InferenceSession(file)
    return session.run(["logits"], {port.name: np.array(inputs[port.name]) for port in session.get_inputs()})[0]


def llama_logits(file, scratch, text):
    """Of the last position."""
    (scratch / "prompt.txt").write_text(text, encoding="utf-8")
    options = ["--no-escape", "--save-logits", "--logits-output-dir", scratch]
    run("llama-debug", "-m", file, "-bf", scratch / "prompt.txt", *options, *EXACT)
    return np.fromfile(scratch / f"llamacpp-{file.stem}.bin", np.float32)


def llama_ids(file, scratch, text):
    (scratch / "prompt.txt").write_text(text, encoding="utf-8")
    return json.loads(
        run("llama-tokenize", "-m", file, "-f", scratch / "prompt.txt", "--ids", "--log-disable", "--no-escape")
    )


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return float(np.abs(ours - theirs).max())
