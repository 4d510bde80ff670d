"""Samples replies to a question, and scores them afterwards: python rollout.py MODEL"""

import sys

import keel

with keel.LLM(sys.argv[1]) as llm:
    question = [{"role": "user", "content": "Name a colour."}]
    rollout = llm.chat(question, n=4, max_tokens=24, temperature=1, seed=1)
    prompt = rollout.prompt_token_ids
    for choice in rollout.choices:
        scores = llm.score(prompt + choice.token_ids, start=len(prompt))
        print(f"{choice.logprobs.sum():9.4f} {scores.logprobs.sum():9.4f} {choice.text!r}")
        if scores.logprobs.tobytes() != choice.logprobs.tobytes():
            sys.exit("The logprobs differ.")
    print(f"The logprobs are the same, bit for bit, under {llm.fingerprint}.")
