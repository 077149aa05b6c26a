"""Seeded damage, to a file's bytes or to a model's fields."""

ODD_NUMBERS = [0, -1, 1, 2, 3, 7, 16, 99, -99, 2**20, 2**31 - 1]


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) or 1)
        size = rng.choice([1, 1, 4, 30])
        kind = rng.choice(["flip"] * 6 + ["cut", "drop", "insert", "repeat"])
        if kind == "flip" and data:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == "cut":
            del data[at:]
        elif kind == "drop":
            del data[at : at + size]
        else:
            data[at:at] = rng.randbytes(size) if kind == "insert" else data[at : at + size]
    return bytes(data)


def corrupt_field(made, rng):
    """Change, drop or repeat one field, so that the file still parses."""
    fields, pending = [], [made]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            fields.append((message, field, value))
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value
    message, field, value = rng.choice(fields)
    names = [found for _, _, found in fields if isinstance(found, str)]

    def other(old):
        if isinstance(old, str):
            return rng.choice([*names, ""])
        if isinstance(old, bytes):
            return rng.choice([old[:-1], old + b"\0", rng.randbytes(len(old))])
        if isinstance(old, float):
            return rng.choice([0.0, -1.0, float("nan"), float("inf"), 1e38])
        if field.enum_type:
            return rng.choice(list(field.enum_type.values_by_number))
        return rng.choice(ODD_NUMBERS + [2**40, 2**62] * (field.type == field.TYPE_INT64))

    if hasattr(value, "append"):
        index = rng.randrange(len(value))
        kind = rng.randrange(2 if field.message_type else 4)
        if kind == 0:
            del value[index]
        elif kind == 1:
            value.append(value[index])
        else:
            value[index] = other(value[index])
    elif field.message_type or rng.random() < 0.15:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, other(value))
