"""The harness's end of a peer's process."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.harness.suite import Peer, Settings, Unavailable
from benchmarks.harness.worker import MARK

ROOT = Path(__file__).resolve().parents[2]


class Failure(Exception):
    """A peer gave a wrong result, ended or hung."""


def _launcher(peer: Peer) -> list[str]:
    if not peer.launcher:
        return []
    name, *arguments = peer.launcher
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        raise Unavailable(f"{name} is not installed")
    return [program, *arguments]


class PeerProcess:
    def __init__(self, peer: Peer, settings: Settings) -> None:
        worker = [sys.executable, "-m", "benchmarks.harness.worker", peer.module, json.dumps(asdict(settings))]
        self._process = subprocess.Popen(
            [*_launcher(peer), *worker],
            cwd=ROOT,
            env={**os.environ, **peer.env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._answers: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._last_lines: deque[str] = deque(maxlen=20)
        self.alive = True
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self._process.stdout:
            if line.startswith(MARK):
                self._answers.put(json.loads(line.removeprefix(MARK)))
            elif line.strip():
                self._last_lines.append(line)
        self._answers.put(None)

    def order(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `answer` tells why it ended
            print(line, file=self._process.stdin, flush=True)

    def answer(self, timeout: float) -> dict[str, Any]:
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            self.stop(patience=0)
            raise Failure(f"no answer in {timeout:g} s\n{''.join(self._last_lines)}") from None
        if answer is None:
            self.stop()
            raise Failure(f"ended with status {self._process.returncode}\n{''.join(self._last_lines)}")
        if "unavailable" in answer:
            self.stop()
            raise Unavailable(answer["unavailable"])
        if "error" in answer:
            raise Failure(answer["error"])
        return answer

    def dismiss(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def stop(self, patience: float = 3) -> None:
        self.alive = False
        self.dismiss()
        for seconds, insist in ((patience, self._process.terminate), (3, self._process.kill)):
            try:
                self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                insist()
