"""The one thread that runs the engine. Requests are handed to it between steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from tenor.engine.engine import Engine
from tenor.engine.memory import Budget
from tenor.interventions.steering import BoundSteer
from tenor.runtime.logging import logger
from tenor.server.errors import ApiError
from tenor.server.jobs import Job
from tenor.server.limits import Limits

_SECONDS_FOR_THE_LAST_STEP = 5


class Worker:
    def __init__(self, model: PreTrainedModel, limits: Limits, likeliest: BoundSteer | None) -> None:
        budget = Budget.for_serving(model, limits.batch_size, limits.cache_bytes, likeliest)
        self._engine = Engine(model, budget, prefix_caching=True)
        self._max_waiting = limits.queue
        # Guards the two fields after it. The list is replaced and never changed, so reading it needs no lock.
        self._changed = threading.Condition()
        self._jobs: list[Job] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="tenor-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_SECONDS_FOR_THE_LAST_STEP)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._is_closed

    @property
    def load(self) -> dict[str, int]:
        """Requests in progress, and requests that wait for room."""
        jobs = self._jobs
        running = sum(job.has_started for job in jobs)
        waiting = sum(not (job.has_started or job.is_cancelled) for job in jobs)
        return {"running": running, "waiting": waiting}

    def check_room(self) -> None:
        if self._is_closed:
            raise _stopped()
        if self.load["waiting"] >= self._max_waiting:
            raise ApiError(429, "The server's queue is full. Try again in a moment.", code="rate_limit_exceeded")

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room()
            self._jobs = [*self._jobs, job]
            self._changed.notify()

    def _run(self) -> None:
        try:
            while jobs := self._wait_for_jobs():
                self._step(jobs)
        # A request's failure never gets this far. Whatever does is a fault in the engine, whose state is then unknown.
        except BaseException:
            logger.critical("The engine has stopped. Restart the server.", exc_info=True)
        with self._changed:
            self._is_closed = True
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.end(_stopped())

    def _wait_for_jobs(self) -> list[Job]:
        """The unfinished jobs, once there are any, or none once the worker is closed."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.is_done]
            self._changed.wait_for(lambda: self._is_closed or self._jobs)
            return [] if self._is_closed else self._jobs

    def _step(self, jobs: list[Job]) -> None:
        # One job at a time, since the cache for scoring is outside the scheduler's budget.
        if scoring := next((job for job in jobs if job.has_prompts_to_score), None):
            with _ending_on_error(scoring):
                scoring.score_prompts(self._engine)
        for job in jobs:
            with _ending_on_error(job):
                job.before_step(self._engine)
        self._engine.step()
        for job in jobs:
            if not job.is_done:
                with _ending_on_error(job):
                    job.after_step()
        self._engine.drop_finished()


@contextmanager
def without_thread_pool() -> Iterator[None]:
    """For torch's work on any thread but the engine's, before the engine starts.

    OpenMP keeps a pool for each thread that has used it. With a second pool there are more threads than cores, and it
    then puts them to sleep between operations, which slows every step.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _ending_on_error(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.end(error)


def _stopped() -> ApiError:
    return ApiError(503, "The server's engine has stopped. Its log has the cause.")
