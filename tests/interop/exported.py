"""Runs an export on padded batches, with a cache and without, and compares it with the model."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tapeformer
import torch
import transformers
from readers import error
from tapeformer import Tape

NEW_TOKENS = 6
AUTO_CLASSES = {"encoder": "AutoModelForMaskedLM", "encoder_decoder": "AutoModelForSeq2SeqLM"}


def shaken(model_keys, seed=0):
    """A model whose weights are all far from their init, so that a mistake would show."""
    model = tapeformer.Model({"model": model_keys, "train.threads": 1})
    random = np.random.default_rng(seed)
    spread = lambda x: 0.15 if x.ndim == 1 else 0.7 / np.sqrt(x.shape[-1])  # noqa: E731
    model.assign({name: x + spread(x) * random.normal(size=x.shape) for name, x in model.parameters().items()})
    return model


def padded(rows, side):
    """The ids and the mask of a batch."""
    longest = max(map(len, rows))
    fill = lambda row, value: [value] * (longest - len(row))  # noqa: E731
    join = (lambda a, b: b + a) if side == "left" else (lambda a, b: a + b)
    ids = [join(row, fill(row, 1)) for row in rows]
    return np.array(ids), np.array([join([1] * len(row), fill(row, 0)) for row in rows])


def session_for(file):
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def run_onnx(session, inputs):
    """The outputs by name. Inputs that the graph lacks are left out, and a cache that is not given is empty."""
    batch = len(inputs["input_ids"])
    empty = lambda port: np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32)  # noqa: E731
    given = {port.name: inputs[port.name] if port.name in inputs else empty(port) for port in session.get_inputs()}
    return dict(zip([port.name for port in session.get_outputs()], session.run(None, given), strict=True))


def as_past(outputs):
    return {name.replace("present.", "past_key_values."): value for name, value in outputs.items()}


class Comparison:
    """What a model gives for three texts of different lengths, the longest of which leaves just room to write in."""

    def __init__(self, model, folder="."):
        self.model, self.folder, config = model, Path(folder), model.config
        self.family, self.has_spans = config["model.family"], config["model.span_positions"]
        self.two_stacks = self.family == "encoder_decoder"
        random = np.random.default_rng(1)
        draw = lambda count: random.integers(0, config["model.vocab_size"], count).tolist()  # noqa: E731
        self.rows = [draw(count) for count in (4, config["model.context"] - NEW_TOKENS, 1)]
        self.answer = [0, *draw(config["model.context"] - 1)] if self.two_stacks else None
        self.logits = [model.logits(row, decoder_ids=self.answer)[0] for row in self.rows]
        self.largest_error = 0
        self.texts = None if self.family == "encoder" else np.array([self.greedy(row) for row in self.rows])

    def greedy(self, row):
        if not self.two_stacks:
            return self.model.generate(row, NEW_TOKENS, temperature=0)
        text = [0]
        while len(text) <= NEW_TOKENS:
            text.append(self.model.logits(row, decoder_ids=text)[0, -1].argmax().item())
        return text[1:]

    def expect_logits(self, batch, mask):
        for ours, theirs, is_token in zip(self.logits, batch, mask, strict=True):
            self.largest_error = max(
                self.largest_error, error(ours, theirs if self.two_stacks else theirs[is_token > 0])
            )
        assert self.largest_error < 1e-4

    def expect_texts(self, texts):
        np.testing.assert_array_equal(np.array(texts)[:, -NEW_TOKENS:], self.texts)

    def decoder_inputs(self, ids, mask):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        if self.has_spans:
            positions = np.stack([positions, 0 * positions], 1)
        prefix = np.array([len(row) for row in self.rows])
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "prefix_length": prefix}

    def check_onnx(self):
        session = session_for(tapeformer.export(self.model, "onnx", self.folder / "plain.onnx", quiet=True))

        def logits(rows, answers):
            ids, mask = padded(rows, "right")
            inputs = self.decoder_inputs(ids, mask) | {"decoder_input_ids": np.array(answers)}
            return run_onnx(session, inputs)["logits"], mask

        self.expect_logits(*logits(self.rows, [self.answer] * len(self.rows)))
        if self.texts is None:
            return
        texts = [[0] if self.two_stacks else list(row) for row in self.rows]
        for _ in range(NEW_TOKENS):
            for text, row in zip(
                texts, logits(*((self.rows, texts) if self.two_stacks else (texts, 0)))[0], strict=True
            ):
                text.append(row[len(text) - 1].argmax())
        self.expect_texts([text[-NEW_TOKENS:] for text in texts])

    def check_cached_onnx(self):
        file = tapeformer.export(self.model, "onnx", self.folder / "cached.onnx", kv_cache=True, quiet=True)
        session = session_for(file)
        ids, mask = padded(self.rows, "right" if self.two_stacks else "left")
        start = {}
        if self.two_stacks:
            encoder = session_for(file.with_suffix(".encoder.onnx"))
            start = as_past(run_onnx(encoder, {"input_ids": ids, "attention_mask": mask}))
            start["encoder_attention_mask"] = mask

        def read(new, mask, past):
            outputs = run_onnx(session, self.decoder_inputs(new, mask) | past)
            return outputs["logits"], past | as_past(outputs)

        # A prefix is read at once. Any other text may come in pieces.
        whole = np.array([self.answer] * len(ids)) if self.two_stacks else ids
        whole_mask = np.ones_like(whole) if self.two_stacks else mask
        cuts = [0, whole.shape[1]] if self.family == "prefix" else [0, 2, 3, whole.shape[1] - 2, whole.shape[1]]
        past, pieces = start, []
        for begin, end in zip(cuts, cuts[1:], strict=False):
            logits, past = read(whole[:, begin:end], whole_mask[:, :end], past)
            pieces.append(logits)
        self.expect_logits(np.concatenate(pieces, 1), mask)

        # ONNX Runtime GenAI pads on the right, and writes on after the padding.
        for side in ["left"] if self.two_stacks else ["left", "right"]:
            text, mask = (whole[:, :1], whole_mask[:, :1]) if self.two_stacks else padded(self.rows, side)
            new, past = text, start
            for _ in range(NEW_TOKENS):
                logits, past = read(new, mask, past)
                last = mask[:, -new.shape[1] :].cumsum(1).argmax(1)
                new = logits[range(len(last)), last].argmax(-1)[:, None]
                text, mask = np.hstack([text, new]), np.hstack([mask, np.ones_like(new)])
            self.expect_texts(text)

    def check_transformers(self):
        """Returns the modelling file's code, or None for a stock type."""
        folder = tapeformer.export(self.model, "hf", self.folder / "hf", quiet=True)
        file = folder / "modeling_tapeformer.py"
        auto = getattr(transformers, AUTO_CLASSES.get(self.family, "AutoModelForCausalLM"))
        loaded, info = auto.from_pretrained(folder, trust_remote_code=file.exists(), output_loading_info=True)
        assert not any(info.values()), info
        answers = {"decoder_input_ids": torch.tensor([self.answer] * len(self.rows))} if self.two_stacks else {}
        # Some stock types count their positions from the start of the padding.
        for side in ["right", "left"] if file.exists() else ["right"]:
            ids, mask = map(torch.tensor, padded(self.rows, side))
            with torch.no_grad():
                self.expect_logits(loaded(ids, attention_mask=mask, **answers).logits.numpy(), mask.numpy())
        ids, mask = map(torch.tensor, padded(self.rows, "right" if self.two_stacks else "left"))
        for use_cache in [] if self.texts is None else [True, False]:
            options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": use_cache}
            self.expect_texts(loaded.generate(ids, attention_mask=mask, **options).numpy())

        again = tapeformer.load(folder, {"train.threads": 1}, quiet=True)
        assert error(self.logits[1], again.logits(self.rows[1], decoder_ids=self.answer)[0]) < 1e-4
        if not file.exists():
            return None
        self.expect_gradients(loaded, answers)
        return file.read_text()

    def expect_gradients(self, loaded, answers):
        """Of a batch that is padded on the left, against ours for its rows one by one."""
        ids, mask = map(torch.tensor, padded(self.rows, "left"))
        batch = loaded(ids, attention_mask=mask, **answers).logits
        self.model.clear_grads()
        loss = 0
        for row, logits, is_token in zip(self.rows, batch, mask, strict=True):
            logits = logits if self.two_stacks else logits[is_token > 0]
            upstream = np.random.default_rng(2).normal(size=logits.shape)
            loss += (logits * torch.tensor(upstream)).sum()
            with Tape() as tape:
                tape.backward(self.model(row, decoder_ids=self.answer), upstream[None])
        loss.backward()
        theirs = dict(loaded.model.named_parameters())
        ours = {name: var.grad for name, var in self.model.variables().items() if name in theirs}
        assert len(ours) > 0 and len(theirs) == len(self.model.variables())
        largest = max(np.abs(gradient).max() for gradient in ours.values() if gradient is not None)
        for name, gradient in ours.items():
            given = 0 if theirs[name].grad is None else theirs[name].grad.numpy()
            assert np.abs(given - (0 if gradient is None else gradient)).max() < 1e-4 * largest, name
        self.model.clear_grads()

    def check_all(self):
        self.check_onnx()
        if self.texts is not None:
            self.check_cached_onnx()
        return self.check_transformers()
