"""Reading what W&B wrote while it was offline."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record


def read_wandb(folder):
    """The records of a folder's offline runs, from LevelDB's log format."""
    records = []
    for path in sorted(
        folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime_ns
    ):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
            size, kind = struct.unpack_from("<HB", data, at + 4)
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(pending))
                pending = b""
    return records


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(records):
    return [as_dict(record.history.item) for record in records if record.HasField("history")]
