"""The LALR tables that lark makes of grammar.lark.

Making them takes longer than compiling a kernel, so grammar.json keeps them. `python -m krn.dsl.tables` renews it.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

_STORED = Path(__file__).with_name("grammar.json")


class Rule(TypedDict):
    origin: str
    length: int
    node: str  # the builder's method, or nothing for a rule whose children go to its parent
    passes_one: bool  # a single child stands for itself


class Tables(TypedDict):
    terminals: dict[str, str]  # by their text
    rules: list[Rule]
    # For each symbol: the state to shift to, or the complement of the rule to reduce by. Parsing starts in state 0.
    states: list[dict[str, int]]


@cache
def stored() -> Tables:
    tables: Tables = json.loads(_STORED.read_bytes())
    return tables


def generate() -> Tables:
    from lark import Lark

    grammar = Lark(_STORED.with_suffix(".lark").read_text("utf-8"), parser="lalr", lexer="basic", keep_all_tokens=True)
    table = grammar.parse_interactive().parser_state.parse_conf
    # lark's own numbers change from run to run.
    order, rules, states = [table.start_state], list[Any](), []
    for state in order:
        actions = {}
        for symbol, (_, target) in sorted(table.states[state].items()):
            known = order if isinstance(target, int) else rules
            if target not in known:
                known.append(target)
            actions[symbol] = order.index(target) if known is order else ~rules.index(target)
        states.append(actions)
    return Tables(
        terminals=dict(sorted((terminal.pattern.value, terminal.name) for terminal in grammar.terminals)),
        rules=[
            Rule(
                origin=rule.origin.name,
                length=len(rule.expansion),
                node="" if rule.origin.name.startswith("_") else rule.alias or rule.origin.name,
                passes_one=rule.options.expand1 and not rule.alias,
            )
            for rule in rules
        ],
        states=states,
    )


if __name__ == "__main__":
    _STORED.write_text(json.dumps(generate(), separators=(",", ":")) + "\n", "utf-8")
