#!/usr/bin/env bash
# usage: tests/fuzz/run.sh SECONDS [READER...]    Finds are kept in build-fuzz/work/READER/.
set -euo pipefail
root=$PWD
seconds=$1
shift
(($#)) || set -- config checkpoint safetensors tokenizer jsonl cache
mkdir -p build-fuzz/work/{config,checkpoint,safetensors,tokenizer,jsonl,cache}/corpus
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
printf '{"text": "a\\u00e9", "n": [1, {}]}\r\n\n{"text": "b"}\n' | tee jsonl/corpus/plain |
  gzip >jsonl/corpus/packed
printf '[10,12,99,"abc",0]' >cache/corpus/survey

for reader; do
  echo "== $reader"
  (cd "$reader" && READER=$reader TMPDIR=$PWD "$root/build-fuzz/tests/fuzz_readers" corpus \
    -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=600 >log 2>&1) ||
    { tail -n 40 "$reader/log"; exit 1; }
  tail -n 1 "$reader/log"
done
