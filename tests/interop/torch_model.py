"""Every model and option again, in plain PyTorch, one unpadded sequence at a time."""

import math

import torch
from torch.nn import functional as F
from transformers.models.t5.modeling_t5 import T5Attention

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
}


def by_layer(setting, layer):
    return setting[layer % len(setting)] if isinstance(setting, list) else setting


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


class Model:
    def __init__(self, config, weights):
        self.c, self.w = config, weights
        self.heads = config["heads"]
        self.largest_scores = {}  # by attention and head, since the last call of loss
        self.kv_heads = config["kv_heads"] or self.heads
        self.size = config["head_size"] or config["width"] // self.heads

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, x, name):
        gain = self.w[f"{name}.weight"]
        runs = x.unflatten(-1, (-1, len(gain)))
        if f"{name}.alpha" in self.w:
            return gain * torch.tanh(self.w[f"{name}.alpha"] * x) + self.w.get(f"{name}.bias", 0)
        if self.c["norm"] != "layernorm":
            return F.rms_norm(runs, gain.shape, gain, self.c["norm_eps"]).flatten(-2)
        return F.layer_norm(runs, gain.shape, gain, self.w.get(f"{name}.bias"), self.c["norm_eps"]).flatten(-2)

    def rotate(self, x, base):
        angles = torch.outer(torch.arange(x.shape[1]), base ** (-torch.arange(0, self.size, 2) / self.size))
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def mix(self, x, q, k, v, name, mask=None, rope_base=None):
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(0, 1) for part in (q, k, v))
        if rope_base:
            q, k = self.rotate(q, rope_base), self.rotate(k, rope_base)
        k, v = (part.repeat_interleave(self.heads // self.kv_heads, 0) for part in (k, v))
        scores = q @ k.mT * (self.c["attention_scale"] or self.size**-0.5)
        mask = torch.zeros(()) if mask is None else mask
        scores = capped(scores + mask.nan_to_num(neginf=0), self.c["attention_cap"])
        scores = scores.masked_fill(mask.isinf(), -math.inf)
        self.largest_scores[name] = scores.detach().amax((1, 2)).maximum(self.largest_scores.get(name, torch.zeros(())))
        mixed = scores.softmax(-1) @ v
        if self.c["attention_gate"] != "none":
            mixed = mixed * self.linear(x, f"{name}.gate").sigmoid().unflatten(1, (self.heads, -1)).transpose(0, 1)
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{name}.out")

    def shift(self, x, name):
        if not self.c.get("token_shift"):
            return x
        return x + 3 * self.w[f"{name}_shift.mix"] * F.pad(x, (0, 0, 1, -1))

    def attend(self, x, name, layer, bias, ids):
        x = self.shift(x, name)
        packed = self.linear(x, f"{name}.qkv")
        q, k, v = packed.split([n * self.size for n in (self.heads, *[self.kv_heads] * 2)], -1)
        if self.c.get("value_embeddings"):
            v = v + self.w[name.replace("attention", "values.weight")][ids]
        if self.c["norm_placement"] == "hybrid":
            v = self.norm(v, f"{name}.value_norm")
        if self.c["qk_norm"] != "none" or self.c["norm_placement"] == "hybrid":
            q, k = self.norm(q, f"{name}.query_norm"), self.norm(k, f"{name}.key_norm")
        if window := by_layer(self.c["window"], layer):
            places = torch.arange(len(x))
            bias = bias.masked_fill((places - places[:, None]).abs() >= window, -math.inf)
        return self.mix(x, q, k, v, name, bias, self.c["positions"] == "rope" and by_layer(self.c["rope_base"], layer))

    def attend_across(self, x, name, memory):
        keys, values = self.linear(memory, f"{name}.key_value").chunk(2, -1)
        return self.mix(x, self.linear(x, f"{name}.query"), keys, values, name)

    def feed_forward(self, x, name):
        return self.linear(ACTIVATIONS[self.c["activation"]](self.linear(x, f"{name}.up")), f"{name}.down")

    def second_sublayer(self, x, name, ids):
        y = (self.experts if self.c["experts"] > 1 else self.feed_forward)(self.shift(x, name), name)
        table = self.w.get(name.replace("ffn", "bigrams.table.weight"))
        if table is None:
            return y
        starts = len(table) - self.c["vocab_size"] + 1
        rows = [(before + 1) * 2654435761 % starts + token for before, token in zip([-1, *ids], ids, strict=False)]
        return y + 3 * table[rows]

    def experts(self, x, name):
        """Every expert on every token, with a gate of zero where it was not chosen."""
        count, active = self.c["experts"], self.c["active_experts"] or 2
        probabilities = self.linear(x, f"{name}.router").softmax(-1)
        best, chosen = probabilities.topk(active)
        gates = torch.zeros_like(probabilities).scatter(1, chosen, best / best.sum(1, True) if active > 1 else best)
        shares = chosen.flatten().bincount(minlength=count) / chosen.numel()
        self.balance_losses.append(0.01 * count * shares @ probabilities.mean(0))
        routed = sum(gates[:, [i]] * self.feed_forward(x, f"{name}.experts.{i}") for i in range(count))
        return routed + self.feed_forward(x, f"{name}.shared") if self.c["shared_experts"] else routed

    def hyper_logits(self, streams, name, part):
        n, flat = streams.shape[1], streams.flatten(1)
        rows = {"pre": slice(n), "post": slice(n, 2 * n), "res": slice(2 * n, None)}[part]
        dynamic = F.rms_norm(flat, flat.shape[1:], eps=self.c["norm_eps"]) @ self.w[f"{name}.connection.weight"][rows].T
        return self.w[f"{name}.connection.{part}_scale"] * dynamic + self.w[f"{name}.connection.{part}_bias"]

    def hyper_connect(self, streams, name, branch, *arguments):
        w = {key.rpartition(".")[2]: value for key, value in self.w.items() if key.startswith(f"{name}.connection.")}
        n, normed = streams.shape[1], F.rms_norm(streams, streams.shape[2:], eps=self.c["norm_eps"])
        for_m, for_r, for_b = w["weight"].split([1, n, 1])
        m = w["pre_bias"][:, None] + w["mix_scale"] * torch.tanh(normed @ for_m.T)
        r = w["res_bias"].view(n, n) + w["mix_scale"] * torch.tanh(normed @ for_r.T)
        b = w["post_bias"][:, None] + w["post_scale"] * torch.tanh(normed @ for_b.T)
        return r.mT @ streams + b * self.wrap((m.mT @ streams)[:, 0], name, branch, *arguments)[:, None]

    def read(self, state, name):
        """The state is [tokens, streams, width] under HC and mHC, and the list of every output under attention."""
        if self.c["residual"] == "hc":
            return state.mean(1)
        if self.c["residual"] == "mhc":
            return (self.hyper_logits(state, name, "pre").sigmoid()[:, None] @ state)[:, 0]
        size = self.c["residual_block_size"] or math.ceil(2 * self.c["layers"] / 8)
        sources = torch.stack([state[0]] + [sum(state[i : i + size]) for i in range(1, len(state), size)])
        keys = F.rms_norm(sources, sources.shape[2:], self.w[f"{name}.connection.norm.weight"], self.c["norm_eps"])
        return ((keys @ self.w[f"{name}.connection.query"].T).softmax(0) * sources).sum(0)

    def sublayer(self, state, name, branch, *arguments):
        if self.c["residual"] in ("add", "none"):
            return self.wrap(state, name, branch, *arguments)
        if self.c["residual"] == "hc":
            return self.hyper_connect(state, name, branch, *arguments)
        output = self.wrap(self.read(state, name), name, branch, *arguments)
        if self.c["residual"] == "attention":
            return [*state, output]
        mixing = self.hyper_logits(state, name, "res").unflatten(1, (state.shape[1], -1)).mT.exp()
        for _ in range(20):
            mixing = mixing / mixing.sum(1, True)
            mixing = mixing / mixing.sum(2, True)
        return mixing @ state + 2 * self.hyper_logits(state, name, "post").sigmoid()[:, :, None] * output[:, None]

    def alpha(self, stack):
        m, n = self.c["layers"], self.c["encoder_layers"] or self.c["layers"]
        if self.c["family"] != "encoder_decoder":
            return (2 * m) ** 0.25
        return 0.81 * (n**4 * m) ** (1 / 16) if stack == "encoder" else (3 * m) ** 0.25

    def layers(self, stack):
        return stack == "encoder" and self.c["encoder_layers"] or self.c["layers"]

    def wrap(self, x, name, branch, *arguments):
        stack, _, layer, part = name.split(".")
        number, keeps = int(layer) + 1, self.c["residual"] == "add"
        scale = self.w.get(f"{name}.layer_scale", 1)

        def f(h):
            return branch(h, name, *arguments)

        def n(h, role="norm"):
            return self.norm(h, f"{name}.{role}")

        placement = self.c["norm_placement"]
        if placement == "mix":
            placement = "post" if number <= max(1, self.layers(stack) // 4) else "pre"
        match placement:
            case "pre":
                return keeps * x + scale * f(n(x))
            case "post":
                return n(keeps * x + scale * f(x))
            case "deepnorm":
                return n(self.alpha(stack) * x + scale * f(x))
            case "sandwich":
                return keeps * x + scale * n(f(n(x)), "output_norm")
            case "output":
                return keeps * x + scale * n(f(x), "output_norm")
            case "none":
                return keeps * x + scale * f(x)
            case "scaled":
                return keeps * x + scale * f(n(x) / math.sqrt(number))
            case "hybrid":
                h = x if part == "attention" else n(x)
                return keeps * h + scale * f(h)
            case "keel":
                across = stack == "decoder" and self.c["family"] == "encoder_decoder"
                y = (1 if number == 1 else (3 if across else 2) * self.layers(stack)) * x + scale * f(n(x))
                return y if (number, part) == (1, "attention") else n(y, "output_norm")

    def embed(self, stack, ids, example):
        places = torch.tensor(example["positions"] or range(len(ids)))
        x = self.w["embedding.weight"][ids] * self.c["embedding_scale"]
        if self.c["positions"] == "learned":
            x = x + self.w[f"{stack}.positions.weight"][places]
        if self.c["positions"] == "sinusoidal":
            angles = places[:, None] / 10000 ** (torch.arange(0, x.shape[1], 2) / x.shape[1])
            x = x + torch.cat([angles.sin(), angles.cos()], -1)
        if self.c["span_positions"]:
            x = x + self.w[f"{stack}.span_positions.weight"][example["span_positions"]]
        if self.c["token_types"]:
            x = x + self.w[f"{stack}.types.weight"][0]
        return self.norm(x, f"{stack}.embedding_norm") if self.c["embedding_norm"] else x

    def stack(self, stack, ids, example, memory=None):
        x = self.embed(stack, ids, example)
        places = torch.arange(len(ids))
        offsets = places - places[:, None]
        prefix = self.c["family"] == "prefix"
        bias = torch.zeros(len(ids), len(ids))
        if self.c["positions"] == "relative":
            buckets = T5Attention._relative_position_bucket(offsets, bidirectional=stack == "encoder" or prefix)
            bias = self.w[f"{stack}.relative_bias.weight"][buckets].permute(2, 0, 1)
        if stack == "decoder":
            bias = bias.masked_fill((offsets > 0) & (places >= (example["prefix"] if prefix else 0)), -math.inf)
        copies = torch.stack([x] * self.c["residual_streams"], 1)
        x = {"hc": copies, "mhc": copies, "attention": [x]}.get(self.c["residual"], x)
        for layer in range(self.layers(stack)):
            block = f"{stack}.blocks.{layer}"
            x = self.sublayer(x, f"{block}.attention", self.attend, layer, bias, ids)
            if memory is not None:
                x = self.sublayer(x, f"{block}.cross_attention", self.attend_across, memory)
            x = self.sublayer(x, f"{block}.ffn", self.second_sublayer, ids)
        if self.c["residual"] in ("hc", "mhc", "attention"):
            x = self.read(x, stack)
        final_norm = self.c["final_norm"]
        if final_norm is None:
            final_norm = self.c["norm_placement"] not in ("post", "deepnorm", "keel", "none")
        return self.norm(x, f"{stack}.final_norm") if final_norm else x

    def logits(self, example):
        encoder_only = self.c["family"] == "encoder"
        memory = self.stack("encoder", example["source"], example) if example["source"] else None
        x = self.stack("encoder" if encoder_only else "decoder", example["tokens"], example, memory)
        if encoder_only:
            x = self.norm(ACTIVATIONS[self.c["activation"]](self.linear(x, "head.transform")), "head.norm")
        head = self.w["embedding.weight" if self.c["tie_embeddings"] else "head.weight"]
        return capped(F.linear(x, head, self.w.get("head.bias")), self.c["logit_cap"])

    def loss(self, batch, objective):
        self.balance_losses, self.largest_scores = [], {}
        logits = torch.cat([self.logits(example) for example in batch])
        targets = torch.tensor([target for example in batch for target in example["targets"]])
        logits, targets = logits[targets >= 0], targets[targets >= 0]
        loss = F.cross_entropy(logits, targets, label_smoothing=objective["label_smoothing"])
        return loss + objective["z_loss"] * logits.logsumexp(-1).square().mean()
