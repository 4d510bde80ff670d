"""Completes a data set's prompts on a Ray cluster, with a copy of the model in each worker.

    python ray_data.py MODEL prompts.jsonl results/ --workers 2

Each line of the input has a `prompt` and a `seed`. Its result does not depend on which worker got
it or on what else was in its batch, so a batch that Ray retries comes out the same, and the whole
equals `keel batch MODEL prompts.jsonl` with the same sampling flags.
"""

import argparse
from typing import Any

import ray

import keel


class Complete:
    def __init__(self, model: str, threads: int, sampling: keel.GenerateOptions) -> None:
        self.llm = keel.LLM(model, threads=threads)
        self.sampling = sampling

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        options: keel.GenerateOptions = {**self.sampling, "seed": batch["seed"]}
        choices = [each.choices[0] for each in self.llm.generate(list(batch["prompt"]), **options)]
        return batch | {
            "text": [choice.text for choice in choices],
            "finish_reason": [choice.finish_reason for choice in choices],
            "token_ids": [choice.token_ids for choice in choices],
            "logprobs": [choice.logprobs.tolist() for choice in choices],
            "system_fingerprint": [self.llm.fingerprint] * len(choices),
            "node": [ray.get_runtime_context().get_node_id()] * len(choices),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face name, or a path that every node has")
    parser.add_argument("input", help="JSON Lines: a file or a folder")
    parser.add_argument("output", help="a folder for Parquet files")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="CPUs for each worker")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--temperature", type=float)
    arguments = parser.parse_args()

    sampling = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    prompts = ray.data.read_json(arguments.input)
    results = prompts.repartition(target_num_rows_per_block=arguments.batch_size).map_batches(
        Complete,
        fn_constructor_args=(arguments.model, arguments.threads, sampling),
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=arguments.threads,
        num_gpus=int(arguments.gpu),
    )
    results.write_parquet(arguments.output)


if __name__ == "__main__":
    main()
