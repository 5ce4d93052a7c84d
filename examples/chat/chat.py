"""Holds one scripted chat twice, with block reuse and without, and compares the two."""

import argparse
from typing import Any

import torch
from runner import Reply, Runner
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvref import KVCacheManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You answer visitors' questions at the Harbour Museum, in one short sentence. "
    "The museum opens at nine and closes at five. A ticket costs twelve euros. "
    "The cafe is on the second floor, and the shop is beside the entrance."
)
QUESTIONS = [
    "When does the museum open?",
    "How much does a ticket cost?",
    "Where is the cafe?",
    "And where is the shop?",
]


def hold_chat(runner: Runner, tokenizer: Any, *, reuse: bool) -> list[Reply]:
    cache = {"enable_block_reuse": reuse, "max_tokens": 1024, "dtype": "float32"}
    manager = KVCacheManager(
        {"kv_cache_config": cache}, runner.layers, device=str(runner.model.device)
    )
    messages = [{"role": "system", "content": SYSTEM}]
    replies = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        (reply,) = runner.generate(
            manager, [prompt], max_new_tokens=24, stop_token=tokenizer.eos_token_id
        )
        answer = tokenizer.decode(reply.tokens, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        replies.append(reply)
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="torch's CPU threads (default 1)")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    runner = Runner(model.to(arguments.device))

    # The first forward pass is slow, and would be charged to whichever chat came first.
    scratch = {"kv_cache_config": {"max_tokens": 32, "dtype": "float32"}}
    warm_up = KVCacheManager(scratch, runner.layers, device=arguments.device)
    runner.generate(warm_up, [range(16)], max_new_tokens=2)

    with_reuse = hold_chat(runner, tokenizer, reuse=True)
    without = hold_chat(runner, tokenizer, reuse=False)
    for question, warm, cold in zip(QUESTIONS, with_reuse, without, strict=True):
        print(f"> {question}\n{tokenizer.decode(warm.tokens, skip_special_tokens=True)}")
        for label, reply in (("with reuse", warm), ("without", cold)):
            print(
                f"  {label:10} {reply.reused:3} of {len(reply.prompt):3} tokens reused, "
                f"first token in {reply.seconds_to_first_token * 1000:4.0f} ms"
            )
        if warm.tokens != cold.tokens:
            raise SystemExit(f"Without reuse the reply was {tokenizer.decode(cold.tokens)!r}.")


if __name__ == "__main__":
    main()
