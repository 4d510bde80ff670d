#!/usr/bin/env bash
# Usage: demo.sh KEEL MODEL
# Streams a chat reply, then shows that a request's logits do not depend on its batch.
set -euo pipefail
keel=$1
model=$2

question="Why is the sky blue? Answer in two sentences."
prompt="The three laws of motion are"
others_before=("Hello" "Here is a recipe for bread, from the flour to the oven:" "2, 3, 5, 7,")
others_after=("def fibonacci(n):" "Once upon a time," "The capital of Peru is" "Dear neighbour,")

# Runs the prompts as one batch and prints the responses, one a line.
batch() {
    printf '{"prompt": "%s", "max_tokens": 16, "temperature": 0, "return_logits_hash": true}\n' "$@" |
        "$keel" batch "$model" -
}

# Prints the logits hash in line $1 of standard input.
hash_in_line() {
    sed -n "$1"'s/.*"logits_hash": *"\([^"]*\)".*/\1/p'
}

printf '\n== keel run %s "%s"\n' "$model" "$question"
"$keel" run "$model" "$question" --max-tokens 96 --temperature 0

printf '\n== keel batch: "%s", alone and among other requests\n' "$prompt"
prompts=("${others_before[@]}" "$prompt" "${others_after[@]}")
alone=$(batch "$prompt" | hash_in_line 1)
batched=$(batch "${prompts[@]}" | hash_in_line $((${#others_before[@]} + 1)))
printf 'logits hash %-16s %s\n' "alone:" "$alone" "in a batch of ${#prompts[@]}:" "$batched"

if [[ -z $alone || -z $batched ]]; then
    echo "FAILED: a response has no logits hash." >&2
    exit 1
elif [[ $alone != "$batched" ]]; then
    echo "FAILED: the batch changed the request's logits." >&2
    exit 1
fi
echo "The logits are the same, bit for bit."
