"""The Python package on a GPU. ./run emulate runs this if the package has been built."""

import os
import tempfile
import unittest

import numpy as np
import tapeformer

IDS = [list(range(16))] * 2


class TwoDevices(unittest.TestCase):
    def setUp(self):
        cache = tempfile.TemporaryDirectory()
        self.addCleanup(cache.cleanup)
        os.environ.update(XDG_CACHE_HOME=cache.name, TAPEFORMER_EMULATE_BF16="1")
        shape = {"vocab_size": 1031, "layers": 1, "width": 16, "heads": 2, "context": 16}
        self.cpu, self.gpu = (
            tapeformer.Model({"model": shape, "train": {"device": device, "precision": "bf16"}})
            for device in ("cpu", "cuda")
        )

    def results_of(self, model):
        batch = tapeformer.Batch([tapeformer.Example(row, row) for row in IDS])
        site = "decoder.blocks.0.ffn.neurons"  # in bf16
        return [
            model.logits(IDS),
            model.activations(IDS, site)[site],
            model(batch).numpy(),
            model.log_probs(batch).numpy(),
        ]

    def test_a_models_methods_work_whichever_device_is_in_use(self):
        expected = self.results_of(self.cpu)
        with self.gpu.in_use():
            inside = [self.results_of(self.gpu), self.results_of(self.cpu)]
        for results in (self.results_of(self.gpu), *inside):
            for actual, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, atol=5e-3)


if __name__ == "__main__":
    unittest.main()
