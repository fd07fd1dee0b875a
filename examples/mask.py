#!/usr/bin/env python3
"""A routine that replaces personal values with keyed digests, so that equal values stay equal.

ROUTINE_MASK_KEY is the secret, and ROUTINE_MASK_COLUMNS lists the columns, with commas. They must be of a text type.
"""
from __future__ import annotations

import hmac
import json
import os
import sys
from typing import Any

KEY = os.environ.get("ROUTINE_MASK_KEY", "").encode()
COLUMNS = frozenset(os.environ.get("ROUTINE_MASK_COLUMNS", "email,phone").split(","))


def edit(change: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The changes that take this one's place, or None to keep it."""
    # The old row is masked too, since the target finds the row by it.
    found = [(row, name) for row in (change.get("old", {}), change.get("new", {})) for name in COLUMNS if row.get(name)]
    for row, name in found:
        row[name] = hmac.new(KEY, row[name].encode(), "sha256").hexdigest()[:16]
    return [change] if found else None


def answer(call: dict[str, Any]) -> dict[str, Any]:
    if not KEY:
        return {"error": "set ROUTINE_MASK_KEY for the worker"}
    return {"results": [edit(change) for change in call["changes"]]} if call["call"] == "edit" else {}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(answer(json.loads(line))), flush=True)
