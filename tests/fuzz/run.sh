#!/usr/bin/env bash
# usage: tests/fuzz/run.sh SECONDS [READER...]    Finds are kept in build-fuzz/work/READER/.
set -euo pipefail
root=$PWD
seconds=$1
shift
readers=(config override checkpoint safetensors tokenizer settings vocabulary packed jsonl csv rows task ids conll chat cache)
(($#)) || set -- "${readers[@]}"
for reader in "${readers[@]}"; do mkdir -p "build-fuzz/work/$reader/corpus"; done
cd build-fuzz/work

# Each reader starts from files that it accepts.
rm -rf run model
"$root/build/tapeformer" train "$root/configs/quickstart.yaml" --out run train.steps=1 \
  "data={path: '$root/LICENSE', tokenizer: bpe, vocab_size: 264}" \
  "model={layers: 1, heads: 1, width: 2, context: 2}" >/dev/null 2>&1
"$root/build/tapeformer" export run --format hf --out model >/dev/null 2>&1
cp "$root"/configs/*.yaml run/config.yaml config/corpus
cp "$root"/tests/fixtures/*.ckpt run/best.ckpt checkpoint/corpus
cp model/model.safetensors safetensors/corpus
cp model/tokenizer.json tokenizer/corpus
{ printf '{' && for file in model/*.json; do printf '"%s": %s,' "${file#*/}" "$(<"$file")"; done &&
  printf '"added_tokens.json": {"<a>": 264}}'; } >settings/corpus/export
printf '{"config.json": {"model_type": "tapeformer", "vocab_size": 9, "tapeformer_model": %s}}' \
  '{"block": "speedrun", "bigram_rows": 2, "window": [4, 0], "norm_placement": "post"}' >settings/corpus/own_type
printf '{"text": "a\\u00e9", "n": [1, {}]}\r\n\n{"text": "b"}\n' | tee jsonl/corpus/plain |
  gzip >jsonl/corpus/packed
printf '[{"text": "a"},\n null, "b"]' >jsonl/corpus/array
printf 'Title\r\nid;Text\r\n1;"a\n""b"""\r\n;\r\n2;5" disk' >csv/corpus/semicolons
printf 'id,query,text,kind\n1,a,b,x\n2,a,c,X.\n3,d,e,-1\n4,a,b,"y,z"\nTotal,,,2' >rows/corpus/classes
printf 'a b;c d;2.5\ne f;g h;1,5\n' >rows/corpus/scores
printf '%s\n' 'context,choices,gold' "a,\"['b\\x41', 'c\\u00e9' '\\n']\",1" 'a,"[1, 2]",0' >task/corpus/lists
printf 'text\tid\n"a" b\t1\n' >csv/corpus/tabs
{ echo one | gzip && echo two | gzip; } >packed/corpus/gzip
printf '\x28\xb5\x2f\xfd\x20\x03\x19\0\0one' >packed/corpus/zstd
printf '\1\0\0\0%.0s' {1..20} >ids/corpus/wide
{ printf '\x88\xd8\x34\1\1\0\0\0\2' && head -c 1019 /dev/zero; } >ids/corpus/llmc
printf "[a #1.txt, 'b', *.c]" >override/corpus/list
printf 'a: &a {layers: 2}\rmodel: {<<: [*a]}\rdata: {path: !!binary 6Q==}' >config/corpus/merge
printf '# id = 1\nAda\tB-PER\n#tag O\n\t\n-DOCSTART- O\n' >conll/corpus/plain
printf '%s\n' '{"system": "s", "history": [["p", "b"]], "tools": "[{}]", "messages": [{"from": "human", "value": [{"text": "q"}]},' \
  '{"role": "assistant", "weight": 1, "function_call": {"arguments": "{}"}}]}' >chat/corpus/plain
printf '[PAD]\n[UNK]\r\n[CLS]\n[SEP]\n[MASK]\na\n##b' >vocabulary/corpus/bert
printf '[10,12,99,"abc",0,2,1,0]' >cache/corpus/survey

for reader; do
  echo "== $reader"
  memory=600
  case $reader in packed | jsonl | csv | rows | task) memory=2200 ;; esac  # zstd's window may be 2 GiB
  (cd "$reader" && READER=$reader TMPDIR=$PWD "$root/build-fuzz/tests/fuzz_readers" corpus \
    -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=$memory >log 2>&1) ||
    { tail -n 40 "$reader/log"; exit 1; }
  tail -n 1 "$reader/log"
done
