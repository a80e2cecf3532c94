"""Long runs. Programs are tried in worker processes, so that a crash or a hang is one more finding."""

import faulthandler
import multiprocessing
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from fuzz import generator, nests, pieces, steps, trial
from fuzz.findings import FindingError
from fuzz.programs import trial as programs

_HANG_SECONDS = 120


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
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(_guarded, self.attempt, source, seed, targets, levels).result()
        except BrokenProcessPool:
            self.pool = None
            raise FindingError("crash or hang") from None


class Campaign:
    def __init__(self, options):
        self.options = options
        self.seeds = iter(range(options.seed, options.seed + (1 if options.file else options.count)))
        self.deadline = time.monotonic() + options.seconds
        self.counts, self.findings = Counter(), {}
        self.lock = threading.Lock()

    def run(self):
        attempt = trial.try_nest if self.options.nests else trial.try_program
        attempt = programs.try_program if self.options.programs else attempt
        attempt = trial.try_steps if self.options.steps else attempt
        if not self.options.jobs:
            self.work(attempt)
            return
        with ThreadPoolExecutor(self.options.jobs) as threads:
            list(threads.map(self.work, [Worker(attempt).try_program for _ in range(self.options.jobs)]))

    def work(self, attempt):
        options = self.options
        for seed in self.seeds:
            if time.monotonic() > self.deadline:
                return
            write = nests.source if options.nests else programs.source if options.programs else None
            write = steps.source if options.steps else write
            text = options.file.read_text("utf-8") if options.file else write and write(seed)
            program = pieces.text("$", text) if text else generator.program(seed)
            try:
                counts = attempt(pieces.source_of(program), seed, options.targets, options.levels)
            except FindingError as finding:
                counts = Counter(failed=1)
                seeds = self.findings.setdefault(finding.kind, [])
                seeds.append(seed)
                if len(seeds) <= options.shown:
                    finding = self.shrink(attempt, program, seed, finding) if options.shrink and not text else finding
                    print(f"== seed {seed}: {finding}\n{pieces.source_of(program)}", flush=True)
            with self.lock:
                self.counts += counts

    def shrink(self, attempt, program, seed, finding):
        targets = [each for each in self.options.targets if finding.kind.startswith(each)] or self.options.targets
        levels = [each for each in trial.LEVELS if finding.detail.startswith(f"check={each}")]
        if not levels or "levels differ" in finding.kind:
            levels = self.options.levels

        def still_fails(source):
            nonlocal finding
            try:
                attempt(source, seed, targets, levels)
            except FindingError as again:
                if again.kind == finding.kind:
                    finding = again
                    return True
            return False

        pieces.shrink(program, still_fails)
        return finding
