"""Long runs. Programs are tried in worker processes, so that a crash or a hang is one more finding."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from fuzz import generator, nests, pieces, steps, trial
from fuzz.findings import FindingError
from fuzz.fusion import generator as stencils
from fuzz.fusion import trial as fusion
from fuzz.gradients import generator as differentiable
from fuzz.gradients import trial as gradients
from fuzz.programs import trial as programs

_HANG_SECONDS = 120


@dataclass(frozen=True)
class Family:
    help: str
    write: Callable  # a seed's text, or its `Piece` if it can shrink
    attempt: Callable
    targets: tuple
    default_targets: tuple = ("cpu",)


_BOTH = ("analysis", "cpu")
FAMILIES = {
    "kernels": Family(
        "kernels against the interpreter (the default)", generator.program, trial.try_program, trial.TARGETS, _BOTH
    ),
    "nests": Family(
        "kernels of loops under random schedules, on back ends", nests.source, trial.try_nest, trial.TARGETS
    ),
    "steps": Family(
        "the analysis on many launches of kernels with step numbers",
        steps.source,
        trial.try_steps,
        trial.TARGETS,
        _BOTH,
    ),
    "programs": Family(
        "programs of launches, also on ranks and exported",
        programs.source,
        programs.try_program,
        programs.TARGETS,
        _BOTH,
    ),
    "fusion": Family("stencil programs with and without fusion", stencils.program, fusion.try_program, fusion.TARGETS),
    "gradients": Family(
        "vjp and jvp against dual numbers", differentiable.program, gradients.try_program, gradients.TARGETS
    ),
}


def _guarded(attempt, *job):
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        return attempt(*job)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, attempt):
        self.pool, self.attempt = None, attempt

    def try_program(self, source, seed, targets, levels):
        context, deaf = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
        self.pool = self.pool or ProcessPoolExecutor(1, context, signal.signal, deaf)
        try:
            return self.pool.submit(_guarded, self.attempt, source, seed, targets, levels).result()
        except BrokenProcessPool:
            self.pool = None
            raise FindingError("crash or hang") from None


class Campaign:
    def __init__(self, options):
        self.options, self.family = options, FAMILIES[options.family]
        self.seeds = iter(range(options.seed, options.seed + (1 if options.file else options.count)))
        self.deadline = time.monotonic() + options.seconds
        self.counts, self.findings, self.running = Counter(), {}, set()
        self.lock = threading.Lock()

    def run(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.stop)
        if not self.options.jobs:
            self.work(self.family.attempt)
            return
        with ThreadPoolExecutor(self.options.jobs) as threads:
            list(threads.map(self.work, [Worker(self.family.attempt).try_program for _ in range(self.options.jobs)]))

    def report(self):
        print(", ".join(f"{name}: {count}" for name, count in sorted(self.counts.items())), flush=True)
        for kind, seeds in list(self.findings.items()):
            print(f"{len(seeds)} x {kind}, with the seeds {seeds[:10]}", flush=True)

    def stop(self, number, _):
        self.report()
        print(f"stopped while trying the seeds {sorted(self.running)}", flush=True)
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(128 + number)

    def work(self, attempt):
        options = self.options
        for seed in self.seeds:
            if time.monotonic() > self.deadline:
                return
            self.running.add(seed)
            written = options.file.read_text("utf-8") if options.file else self.family.write(seed)
            program = pieces.text("$", written) if isinstance(written, str) else written
            try:
                counts = attempt(pieces.source_of(program), seed, options.targets, options.levels)
            except FindingError as finding:
                counts = Counter(failed=1)
                seeds = self.findings.setdefault(finding.kind, [])
                seeds.append(seed)
                if len(seeds) <= options.shown:
                    if options.shrink and program is written:
                        finding = self.shrink(attempt, program, seed, finding)
                    print(f"== seed {seed}: {finding}\n{pieces.source_of(program)}", flush=True)
            with self.lock:
                self.counts += counts
                self.running.remove(seed)

    def shrink(self, attempt, program, seed, finding):
        targets = [each for each in self.options.targets if finding.kind.startswith(f"{each}:")]
        targets = targets or self.options.targets
        levels = [each for each in trial.LEVELS if finding.detail.startswith(f"check={each}")]
        if not levels or "levels differ" in finding.kind:
            levels = self.options.levels

        def still_fails(source):
            nonlocal finding
            if time.monotonic() > self.deadline:
                return False
            try:
                attempt(source, seed, targets, levels)
            except FindingError as again:
                if again.kind == finding.kind:
                    finding = again
                    return True
            return False

        pieces.shrink(program, still_fails)
        return finding
