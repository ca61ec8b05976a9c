"""Calls Hugging Face folders as people's scripts do, in whichever transformers is on the path.

    as_users_do.py TEXT SHORT_TEXT OUT.json FOLDER...
"""

import json
import sys

import torch
import transformers


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForMaskedLM if config.model_type == "bert" else auto
    return auto.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def written(model, tokenizer, inputs, **options):
    torch.manual_seed(1)
    ids = model.generate(**inputs, **options)
    first = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.batch_decode(ids[:, first:], skip_special_tokens=True)


def use(folder, text, short):
    model, tokenizer = load(folder)
    seen = {"ids": tokenizer(text).input_ids, "context": tokenizer.model_max_length, "pad": tokenizer.pad_token}

    def logits(inputs):
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = [[model.config.decoder_start_token_id]] * len(inputs["input_ids"])
        return model(**{key: torch.tensor(value) for key, value in inputs.items()}).logits.float()

    seen["logits"] = logits(tokenizer([text]))[0, -1].tolist()
    if model.config.model_type == "bert":
        seen["pair"] = logits(tokenizer([text], [short]))[0, -1].tolist()
        fill = transformers.pipeline("fill-mask", folder, device="cpu")
        seen["pipeline"] = [guess["token"] for guess in fill(short + tokenizer.mask_token)]
        _, info = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
        seen["missing"] = sorted(info["missing_keys"])
    else:
        seen["generated"] = written(model, tokenizer, tokenizer(text, return_tensors="pt"))[0]
    if not model.config.is_encoder_decoder and model.config.model_type != "bert":
        write = transformers.pipeline("text-generation", folder, device="cpu")
        seen["pipeline"] = write(text, do_sample=False, max_new_tokens=5)[0]["generated_text"]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": short}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        seen["chat"] = written(model, tokenizer, inputs)[0]

    # A vocabulary of characters has no spare token, so any will do: the attention mask hides it.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    one_place = model.config.is_encoder_decoder
    last = 0 if one_place else len(tokenizer(short).input_ids) - 1
    padded = logits(tokenizer([text, short], padding=True, padding_side="right"))[1, last]
    seen["padding_error"] = (padded - logits(tokenizer([short]))[0, last]).abs().max().item()
    if "generated" in seen and model.config.model_type != "openai-gpt":  # whose positions ignore the mask
        side = "right" if one_place else "left"
        batch = tokenizer([text, short], padding=True, padding_side=side, return_tensors="pt")
        options = {"max_new_tokens": 5, "do_sample": False}
        alone = written(model, tokenizer, tokenizer(short, return_tensors="pt"), **options)
        seen["batch_agrees"] = written(model, tokenizer, batch, **options)[1] == alone[0]
    return seen


if __name__ == "__main__":
    text, short, out, *folders = sys.argv[1:]
    with torch.no_grad(), open(out, "w") as file:
        json.dump({"version": transformers.__version__} | {name: use(name, text, short) for name in folders}, file)
