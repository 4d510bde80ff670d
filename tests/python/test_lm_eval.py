"""lm-evaluation-harness scores SmolLM2 through keel serve as it does through transformers."""

import numpy as np
import pytest
from serving import serve

pytestmark = pytest.mark.slow

# Each question's right answer comes first. Some are beyond the model, so that accuracy can move
# both ways, some have characters that span tokens, and the first has the greedy reply.
QUESTIONS = [
    [
        "Which planet is the largest?",
        "The largest planet in our solar system is Jupiter",
        "Mars",
        "Io",
    ],
    ["What is the capital of France?", "Paris", "Lyon", "Berlin"],
    ["What do bees make?", "honey", "milk", "silk thread"],
    ["How many legs does a spider have?", "eight", "six", "four"],
    ["What keeps a sailing boat from sliding sideways?", "the keel", "the mast", "the anchor"],
    ["What is 17 × 23?", "391", "381", "401"],
    ["Which city is in Brazil?", "São Paulo", "Zürich", "Kraków"],
    ["How is Tokyo written in Japanese?", "東京", "大阪", "北京"],
    ["Which emoji is a fox?", "🦊", "🐳", "🌵"],
    ["What does len([1, 2, 3]) return in Python?", "3", "[3]", "an error,\nsince it is a list"],
    ["Which gas do plants take in to grow?", "carbon dioxide", "helium", "neon"],
    ["Which of these is not a mammal?", "a shark", "a whale", "a bat"],
]

# In nats, for the sum over a choice's tokens. Keel keeps keys and values in 16 bits.
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def evaluate(smollm2):
    """Gives the metrics, and [question, choice, (log-likelihood, is greedy)], for a backend."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"question": question, "choices": choices} for question, *choices in QUESTIONS]
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def run(backend, batch_size=1, **arguments):
        output = lm_eval.simple_evaluate(
            backend,
            {"pretrained": str(smollm2), **arguments},
            tasks=[dict(task)],
            task_manager=TaskManager(include_defaults=False),
            batch_size=batch_size,
            device="cpu",
            bootstrap_iters=0,
        )
        metrics = [output["results"]["quiz"][f"{name},none"] for name in ["acc", "acc_norm"]]
        samples = sorted(output["samples"]["quiz"], key=lambda sample: sample["doc_id"])
        return metrics, np.array([sample["filtered_resps"] for sample in samples])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield run


@pytest.fixture(scope="module")
def reference(evaluate):
    return evaluate("hf", batch_size=8, dtype="float32")


@pytest.fixture(scope="module")
def through_keel(evaluate, build, smollm2):
    with serve(build, smollm2, "--api-key", "key") as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "key")
        url = f"{server.url}/v1/completions"
        yield lambda **more: evaluate("local-completions", base_url=url, auth_token="key", **more)


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_scores_are_those_of_transformers(through_keel, reference, tokenizer):
    expected_metrics, expected = reference
    metrics, scores = through_keel(tokenizer_backend=tokenizer)
    assert scores.shape == (len(QUESTIONS), 3, 2)
    assert 0 < expected_metrics[0] < 1
    assert metrics == expected_metrics
    errors = np.abs(scores[..., 0] - expected[..., 0])
    print(f"acc and acc_norm {metrics}; error {errors.mean():.4f} mean, {errors.max():.4f} most")
    assert errors.max() <= TOLERANCE
    assert expected[..., 1].any()
    assert (scores[..., 1] == expected[..., 1]).all()


def test_batching_and_concurrency_change_no_bit(through_keel):
    _, alone = through_keel()
    _, together = through_keel(batch_size=4, num_concurrent=4)
    assert (alone == together).all()
