# The parts of a modelling file that are the same for every model. modeling_file.cpp leaves out this comment, puts the
# model's own classes in the place of Network, and keeps only the definitions that are used. A line that ends in
# "# if: name" is kept only if the model has that trait, and one that ends in "# if: not name" only if it lacks it.


"""A model that tapeformer exported. Load its folder with an Auto class of transformers, and trust_remote_code=True.

The layers were written from a recording of the model's forward pass, so their sizes are fixed. Matrix products are in
the type of the weights, and all else is in float32. There is no dropout, and no auxiliary loss.
"""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import modeling_outputs


class TapeformerConfig(transformers.PretrainedConfig):
    model_type = "tapeformer"
    keys_to_ignore_at_inference = ["past_key_values"]


class Network(nn.Module):
    pass


class TapeformerBase(transformers.PreTrainedModel):
    config_class = TapeformerConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = False
    _supports_cache_class = True

    def __init__(self, config):
        super().__init__(config)
        self.model = Network()
        self.post_init()

    def _init_weights(self, module):
        """The weights come from the folder."""

    def get_input_embeddings(self):
        return self.model.embedding

    def get_output_embeddings(self):  # if: tokens
        """The head. If that is no plain layer, as when it is tied, a new one that shares its weights."""  # if: tokens
        return output_layer(getattr(self.model, "head", None), self.model.embedding)  # if: tokens

    def resize_token_embeddings(self, new_num_tokens=None, pad_to_multiple_of=None, mean_resizing=True):
        size = self.config.vocab_size
        if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
            raise NotImplementedError(f"this model's vocabulary is fixed at {size} tokens in its code")
        return self.get_input_embeddings()


class TapeformerForCausalLM(TapeformerBase, transformers.GenerationMixin):
    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        token_type_ids=None,
        past_key_values=None,
        use_cache=None,
        labels=None,
        prefix_length=None,  # if: prefix
        blank=None,  # if: spans
        **kwargs,
    ):
        check_options(self.config, kwargs, past_key_values)
        cache = past_key_values
        if cache is None and (use_cache or (use_cache is None and not self.training)):
            cache = transformers.DynamicCache()
        batch = CachedBatch(input_ids, attention_mask, cache, token_type_ids, position_ids)  # if: cache
        batch = PackedBatch(input_ids, attention_mask, cache, token_type_ids)  # if: not cache
        mark_prefix(batch, prefix_length, attention_mask, labels)  # if: prefix
        mark_spans(batch, position_ids, blank)  # if: spans
        check_positions(self.config, getattr(batch, "table_positions", batch.positions))  # if: table
        logits = batch.unpack(self.model(batch))
        loss = None if labels is None else token_loss(logits[:, :-1], labels[:, 1:])
        return modeling_outputs.CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=cache)

    def generate(self, inputs=None, *args, **kwargs):  # if: prefix
        """The prompt is the prefix, in which all tokens see each other."""  # if: prefix
        ids = kwargs.get("input_ids", inputs)  # if: prefix
        check_options(self.config, kwargs)  # if: prefix
        if kwargs.get("attention_mask") is None:  # if: prefix
            kwargs["attention_mask"] = torch.ones_like(ids)  # if: prefix
        tokens = kwargs["attention_mask"].sum(1)  # if: prefix
        if "blank" in kwargs:  # the prompt's last token then starts the span that fills it  # if: spans
            kwargs["blank"], tokens = per_row(kwargs["blank"], tokens), tokens - 1  # if: spans
        kwargs["prefix_length"] = per_row(kwargs.get("prefix_length", tokens), tokens)  # if: prefix
        return super().generate(inputs, *args, **kwargs)  # if: prefix


class TapeformerForConditionalGeneration(TapeformerBase, transformers.GenerationMixin):
    main_input_name = "input_features"  # if: audio

    def get_encoder(self):
        return SourceReader(self.model, self.config)

    def forward(
        self,
        input_ids=None,  # if: not audio
        input_features=None,  # if: audio
        attention_mask=None,
        decoder_input_ids=None,
        decoder_attention_mask=None,
        encoder_outputs=None,
        past_key_values=None,
        use_cache=None,
        labels=None,
        token_type_ids=None,
        **kwargs,
    ):
        check_options(self.config, kwargs, getattr(past_key_values, "self_attention_cache", past_key_values))
        if encoder_outputs is None:
            encoder_outputs = self.get_encoder()(input_ids, attention_mask)  # if: not audio
            encoder_outputs = self.get_encoder()(input_features)  # if: audio
        if decoder_input_ids is None:
            decoder_input_ids = F.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id).clamp(min=0)
        cache = past_key_values
        if cache is None and (use_cache or (use_cache is None and not self.training)):
            cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        own = getattr(cache, "self_attention_cache", cache)
        batch = CachedBatch(decoder_input_ids, decoder_attention_mask, own)  # if: cache
        batch = PackedBatch(decoder_input_ids, decoder_attention_mask, own)  # if: not cache
        check_positions(self.config, batch.positions)  # if: table
        batch.source = PackedBatch(encoder_outputs[0], attention_mask)  # if: not audio
        batch.source = PackedBatch(encoder_outputs[0])  # if: audio
        batch.memory = batch.source.pack(encoder_outputs[0])
        batch.keep = keeper(own, encoder_outputs[0])  # if: cache
        logits = batch.unpack(self.model(batch))
        return modeling_outputs.Seq2SeqLMOutput(
            loss=None if labels is None else token_loss(logits, labels),
            logits=logits,
            past_key_values=cache,
            encoder_last_hidden_state=encoder_outputs[0],
        )


class SourceReader(nn.Module):
    """The encoder, as generate() calls it."""

    def __init__(self, network, config):
        super().__init__()
        self.network, self.config = network, config

    def forward(
        self,
        input_ids=None,  # if: not audio
        input_features=None,  # if: audio
        attention_mask=None,
        **kwargs,
    ):
        check_options(self.config, kwargs)
        batch = PackedBatch(input_ids, attention_mask)  # if: not audio
        check_positions(self.config, batch.positions, "encoder_context")  # if: source_table
        batch = PackedBatch(input_features[:, 0, ::2])  # two frames for each position  # if: audio
        batch.features = input_features.mT.float()  # if: audio
        return modeling_outputs.BaseModelOutput(last_hidden_state=batch.unpack(self.network.encode(batch)))


class TapeformerForMaskedLM(TapeformerBase):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, labels=None, **kwargs):
        batch = whole_texts(self.config, input_ids, attention_mask, token_type_ids, kwargs)
        logits = batch.unpack(self.model(batch))
        loss = None if labels is None else token_loss(logits, labels)
        return modeling_outputs.MaskedLMOutput(loss=loss, logits=logits)


class TapeformerForTokenClassification(TapeformerBase):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, labels=None, **kwargs):
        batch = whole_texts(self.config, input_ids, attention_mask, token_type_ids, kwargs)
        logits = batch.unpack(self.model(batch))
        loss = None if labels is None else token_loss(logits, labels)
        return modeling_outputs.TokenClassifierOutput(loss=loss, logits=logits)


class TapeformerForSequenceClassification(TapeformerBase):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, labels=None, **kwargs):
        logits = self.model(whole_texts(self.config, input_ids, attention_mask, token_type_ids, kwargs))
        if labels is None:
            loss = None
        elif self.config.problem_type == "regression":
            loss = F.mse_loss(logits, labels.float().reshape(logits.shape))
        elif self.config.problem_type == "multi_label_classification":
            loss = F.binary_cross_entropy_with_logits(logits, labels.float().reshape(logits.shape))
        else:
            loss = F.cross_entropy(logits, labels.flatten())
        return modeling_outputs.SequenceClassifierOutput(loss=loss, logits=logits)


class TapeformerEmbeddingModel(TapeformerBase):
    """It gives each token's state. sentence-transformers pools those, as modules.json says."""

    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, **kwargs):
        batch = whole_texts(self.config, input_ids, attention_mask, token_type_ids, kwargs)
        return modeling_outputs.BaseModelOutput(last_hidden_state=batch.unpack(self.model(batch)))


def check_options(config, options, cache=None):
    """Refuses what other models of transformers take, and this one would pass over."""
    for name in ("inputs_embeds", "decoder_inputs_embeds"):
        if options.get(name) is not None:
            raise NotImplementedError(f"this model takes no {name}. Give it token ids")
    for name in ("output_hidden_states", "output_attentions"):
        if getattr(config, name, False) if options.get(name) is None else options[name]:
            raise NotImplementedError(f"this model has no {name}. Put a forward hook on a module to see its output")
    if cache is not None and not isinstance(cache, transformers.DynamicCache):
        raise NotImplementedError(f"this model needs the default DynamicCache, and not a {type(cache).__name__}")


def check_positions(config, positions, key="context"):
    limit = config.tapeformer_model.get(key) or config.tapeformer_model["context"]
    if (positions >= limit).any():
        raise ValueError(f"this model has positions for only {limit} tokens. Shorten the text, or generate fewer")


def whole_texts(config, ids, mask, types, options):
    check_options(config, options)
    batch = PackedBatch(ids, mask, types=types)
    check_positions(config, batch.positions)  # if: table
    return batch


def output_layer(head, table):
    if isinstance(head, nn.Linear):
        return head
    weight = getattr(head, "weight", table.weight)
    layer = Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, getattr(head, "bias", None)
    return layer


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class CachedBatch:
    """The new tokens, which follow the `past` ones in the cache. Its rows may be padded at either end."""

    def __init__(self, ids, mask=None, cache=None, types=None, positions=None):
        self.ids, self.device, (self.size, self.length) = ids, ids.device, ids.shape
        self.past = self.earlier = 0 if cache is None else cache.get_seq_length()
        self.mask = ids.new_ones(self.size, self.past + self.length, dtype=torch.bool) if mask is None else mask.bool()
        if self.mask.shape != (self.size, self.past + self.length):
            raise ValueError("attention_mask must be [batch, cached tokens + new tokens]")
        counts = self.mask.cumsum(1)
        self.starts = (counts == 0).sum(1)
        self.lengths = self.starts + counts[:, -1]
        if (self.mask[:, 1:] > self.mask[:, :-1]).logical_and(counts[:, :-1] > 0).any():
            raise ValueError("a row has padding between its tokens. To generate, pad on the left")
        self.positions = (counts[:, self.past :] - 1).clamp(min=0)
        if positions is not None and positions.dim() == 2:
            self.positions = positions.expand_as(ids)
        self.types = torch.zeros_like(ids) if types is None else types  # if: types
        self._cache, self._slot = cache, 0

    def cache(self, x, hide_padding=False):
        """From [batch, length, ...] to [batch, past + length, ...]. Each call of a pass has a slot of its own."""
        if hide_padding:
            x = torch.where(self.mask[:, self.past :].reshape(x.shape[:2] + (1,) * (x.dim() - 2)), x, 0)
        self._slot += 1
        return remember(self._cache, self._slot - 1, x)

    def unpack(self, x):
        return x


class PackedBatch:
    """Whole sequences, each with its tokens moved in front of its padding.

    A cache holds only the earlier tokens themselves, which are all read again.
    """

    def __init__(self, ids, mask=None, cache=None, types=None):
        self.past, self.earlier = 0, 0 if cache is None else cache.get_seq_length()
        types = torch.zeros_like(ids) if types is None else types  # if: types
        ids = remember(cache, 0, ids)
        self.device, (self.size, self.length) = ids.device, ids.shape[:2]
        mask = ids.new_ones(self.size, self.length, dtype=torch.bool) if mask is None else mask.bool()
        if mask.shape != ids.shape[:2]:
            raise ValueError("attention_mask must be [batch, cached tokens + new tokens]")
        self._order = (~mask).int().argsort(dim=1, stable=True)
        self.ids, self.mask, self.lengths = self.pack(ids), self.pack(mask), mask.sum(1)
        self.starts = torch.zeros_like(self.lengths)  # if: prefix
        self.positions = torch.arange(self.length, device=self.device).expand(self.size, -1)
        self.types = self.pack(remember(cache, 1, types))  # if: types
        self.prefix_lengths = self.lengths  # if: prefix
        self.table_positions, self.span_positions = self.positions, torch.zeros_like(self.positions)  # if: spans

    def pack(self, x):
        return x[torch.arange(self.size, device=self.device)[:, None], self._order]

    def unpack(self, x):
        """The new tokens' values, in the places where the caller had them."""
        return x[torch.arange(self.size, device=self.device)[:, None], self._order.argsort(1)[:, self.earlier :]]


def remember(cache, slot, x):
    """x, after what earlier passes stored in this slot. It is kept as the keys of one head, with empty values."""
    if cache is None:
        return x
    layers = getattr(cache, "layers", None)
    while layers and len(layers) <= slot:
        layers.append(type(layers[0])())
    keys = x.reshape(x.shape[0], 1, x.shape[1], -1)
    return cache.update(keys, keys[..., :0], slot)[0].reshape(x.shape[0], -1, *x.shape[2:])


def keeper(cache, memory):
    """A function that computes what depends on the source alone in the first pass, and recalls it in later ones."""
    if cache is None:
        return lambda compute: compute()
    if getattr(cache, "memory", None) is not memory:
        cache.memory, cache.kept = memory, []
    earlier = iter(list(cache.kept))

    def keep(compute):
        value = next(earlier, None)
        if value is None:
            cache.kept.append(value := compute())
        return value

    return keep


def per_row(counts, like):
    return torch.as_tensor(counts, device=like.device).expand_as(like)


def mark_prefix(batch, prefix_length, mask, labels):
    """By default, the prefix is the tokens before the first label, or else all of them."""
    if prefix_length is None and batch.earlier > 0:
        raise ValueError("give prefix_length again with a cache that is not empty")
    if prefix_length is None and labels is not None:
        prefix_length = (((labels != -100).cumsum(1) == 0) * (1 if mask is None else mask)).sum(1)
    ends = batch.lengths if prefix_length is None else batch.starts + per_row(prefix_length, batch.lengths)
    batch.prefix_lengths = ends.minimum(batch.lengths)


def mark_spans(batch, position_ids, blank):
    """GLM's two positions: those of position_ids [batch, 2, length], or those of a span that fills one blank."""
    table, span = batch.positions, torch.zeros_like(batch.positions)
    if position_ids is not None and position_ids.dim() == 3:
        table, span = position_ids.unbind(1)  # if: cache
        table, span = map(batch.pack, position_ids.unbind(1))  # if: not cache
    elif blank is not None:
        span = (table + 1 - (batch.prefix_lengths - batch.starts)[:, None]).clamp(min=0)
        table = torch.where(span > 0, per_row(blank, batch.lengths)[:, None], table)
    batch.table_positions, batch.span_positions = table, span


def parameter(*shape):
    return nn.Parameter(torch.zeros(shape))


class Weights(nn.Module):
    """Parameters of these shapes, for another module to compute with."""

    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, parameter(*shape))


class Embedding(nn.Embedding):
    def forward(self, ids):
        return embedding(self.weight, ids)


class Linear(nn.Linear):
    def forward(self, x):
        return linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, x):
        return layer_norm(x, self.weight, self.bias, eps=self.eps)


class RMSNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return rms_norm(x, self.weight, eps=self.eps)


def embedding(table, ids):
    return F.embedding(ids.long(), table).float()


def linear(x, weight, bias=None):
    return F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).float()


def matmul(a, b):
    return a.float() @ b.float()


def layer_norm(x, weight, bias=None, *, eps):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), None if bias is None else bias.float(), eps)


def rms_norm(x, weight=1, bias=None, *, eps):
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    return x if bias is None else x + bias


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def geglu(x):
    gate, up = x.chunk(2, -1)
    return gelu_tanh(gate) * up


def geglu_exact(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def query_key_norm(qkv, query_gain, key_gain, *, heads, norm, eps):
    """A gain of one head's size normalises each head apart, and a wider one all of them together."""
    query_heads, key_heads, size = heads
    q, k, v = qkv.split([query_heads * size, key_heads * size, key_heads * size], -1)
    q, k = (norm(x.unflatten(-1, (-1, len(gain))), gain, eps=eps) for x, gain in ((q, query_gain), (k, key_gain)))
    return torch.cat([q.flatten(-2), k.flatten(-2), v], -1)


def rope(x, positions, *, heads, base, scaling=None, fraction=1):
    """Rotary positions on [batch, length, queries | keys | values]. `heads` is (query heads, key heads, head size)."""
    query_heads, key_heads, size = heads
    pairs, turning = torch.arange(size // 2, dtype=torch.float64), int(fraction * size) // 2
    frequencies = base ** (-pairs / turning) * (pairs < turning)
    if scaling:  # Llama 3's
        factor, low, high, context = scaling
        kept = ((context * frequencies / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions[..., None, None] * frequencies.float().to(x.device)
    turned, values = x.flatten(2).split([(query_heads + key_heads) * size, key_heads * size], -1)
    a, b = turned.unflatten(-1, (-1, size)).chunk(2, -1)
    turned = torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
    return torch.cat([turned.flatten(2), values], -1).reshape(x.shape)


def attention(queries, keys_values, *, heads, scale, bias=None, cap=0, **limits):
    """Q is the first columns of `queries`, and K and V are the last of `keys_values`.

    `heads` is (query heads, key heads, head size). A query that sees no key gives zeros.
    """
    query_heads, key_heads, size = heads
    q = queries[..., : query_heads * size].unflatten(-1, (-1, size)).transpose(1, 2)
    kv = keys_values[..., -2 * key_heads * size :].unflatten(-1, (2, -1, size)).permute(2, 0, 3, 1, 4)
    k, v = kv if key_heads == query_heads else kv.repeat_interleave(query_heads // key_heads, 2)
    distance, seen = visible_keys(queries, keys_values, **limits)
    sees_any = seen.any(-1, keepdim=True)
    added = 0.0 if bias is None else bias[distance + len(bias) // 2].permute(2, 0, 1)
    if cap:
        scores = cap * torch.tanh((scale * q @ k.mT + added) / cap)
        mixed = torch.where(seen | ~sees_any, scores, -torch.inf).softmax(-1) @ v
    else:
        mask = torch.where(seen | ~sees_any, added, -torch.inf).to(q.dtype)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return (mixed * sees_any).transpose(1, 2).flatten(2)


def attention_range(queries, keys, **limits):
    """What is added to the scores: 0 for the keys that a query sees, and minus infinity for the others."""
    return torch.where(visible_keys(queries, keys, **limits)[1], 0.0, -torch.inf)


def visible_keys(queries, keys, first=None, causal=False, window=0, mask=None, starts=None, ends=None, prefix=None):
    """How far each query comes after each key, and whether it sees that key: [batch or 1, 1, queries, keys]."""
    first = max(0, keys.shape[1] - queries.shape[1]) if first is None else first
    key = torch.arange(keys.shape[1], device=keys.device)
    distance = first + torch.arange(queries.shape[1], device=keys.device)[:, None] - key
    seen = distance[None] >= 0 if causal else torch.ones_like(distance[None], dtype=torch.bool)
    if prefix is not None:
        seen = seen | (key < prefix[:, None, None])
    if window:
        seen = seen & (distance.abs() < window)
    if mask is not None:
        seen = seen & mask[:, None]
    if starts is not None:
        seen = seen & (key >= starts[:, None, None])
    if ends is not None:
        seen = seen & (key < ends[:, None, None])
    return distance, seen[:, None]


def relative_buckets(table, reach):
    """The bucket of each distance from -reach to reach. Past the ends of the table, it changes no more."""
    return table[(torch.arange(-reach, reach + 1, device=table.device) + len(table) // 2).clamp(0, len(table) - 1)]


def mix(sources, weights, *, width):
    """The sources are K runs of `width` columns, and `weights` is [K, M] for each token. The result is M runs."""
    runs = torch.cat(sources, -1).unflatten(-1, (-1, width))
    return (weights.unflatten(-1, (runs.shape[-2], -1)).mT @ runs).flatten(-2)


def sinkhorn(logits, *, size, rounds):
    """Scales the rows and then the columns of a square matrix to sum to 1, again and again."""
    x = logits.unflatten(-1, (size, size)).softmax(-1)
    for step in range(1, 2 * rounds):
        x = x / x.sum(-1 - step % 2, keepdim=True)
    return x.flatten(-2)


def top_k(x, k):
    """The indices of the k largest. Ties go to the earlier one."""
    return x.argsort(dim=-1, descending=True, stable=True)[..., :k]


def top_k_mask(x, k):
    return torch.zeros_like(x).scatter(-1, top_k(x, k), 1)


def take_rows(x, chosen, expert):
    """The tokens that chose this expert."""
    return x[chosen[..., expert] > 0]


def put_rows(parts, chosen):
    """Adds each expert's results into the places of its tokens."""
    total = parts[0].new_zeros(*chosen.shape[:-1], parts[0].shape[-1])
    for expert, part in enumerate(parts):
        total = total.index_put(chosen[..., expert].nonzero(as_tuple=True), part, accumulate=True)
    return total


def mean_token(x, mask):
    return torch.where(mask[..., None], x, 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def last_token(x, mask):
    return x[torch.arange(len(x), device=x.device), (mask.sum(1) - 1).clamp(min=0)]


def windows(x, *, width, stride):
    """Row t holds the `width` rows that are centred on row t * stride, so a linear layer on it is a convolution."""
    return F.pad(x, (0, 0, width // 2, width // 2)).unfold(1, width, stride).mT.flatten(2)
