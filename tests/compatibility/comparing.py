def losses(old, new, path=""):
    """Where a JSON document lacks or changes something of an older one. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}.{key} is gone" for key in old.keys() - new.keys()]
        return missing + [one for key in old.keys() & new.keys() for one in losses(old[key], new[key], f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [one for at, pair in enumerate(zip(old, new, strict=True)) for one in losses(*pair, f"{path}[{at}]")]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
