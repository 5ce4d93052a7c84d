"""Shows, with exllamav3's calls alone, that a recurrent model loses a cached prompt.

A job shares pages with an earlier prompt and finds no checkpoint among them, so it computes them
again. After each chunk, `Job.prefill` sets the fill of the page after the chunk to 0, though that
page is full and shared. If the job is cancelled then, the earlier prompt no longer hits past it.

Takes the path of a checkout, and exits with 0 while the bug shows.
"""

import sys

from _exllamav3 import load, new_generator, new_job

PAGE = 256
PROMPT = list(range(1000, 1002 + 6 * PAGE))


def tokens_reused(checkout: str, *, with_fork: bool) -> int:
    package = load(checkout)
    generator = new_generator(package, pages=16, page_size=PAGE, is_recurrent=True)

    def start(prompt: list[int], chunk: int | None = None) -> int:
        """Runs the job's first chunk, cancels it, and returns the hit that it had."""
        job = new_job(package, prompt, max_new_tokens=5)
        generator.enqueue(job)
        generator.iterate_start_jobs([])
        hit = int(job.sequences[0].kv_position)
        job.prefill([], chunk)
        generator.cancel(job)
        return hit

    start(PROMPT)
    if with_fork:
        start([*PROMPT[: 5 * PAGE], 7, 8], chunk=2 * PAGE)
    reused = start(PROMPT)
    fork = "after" if with_fork else "without"
    print(f"{fork} a cancelled fork: the same prompt reuses {reused} tokens")
    return reused


if __name__ == "__main__":
    control, reused = (tokens_reused(sys.argv[1], with_fork=fork) for fork in (False, True))
    sys.exit(0 if reused < control else "The bug is gone.")
