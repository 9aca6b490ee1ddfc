"""Parses its arguments with argparse or Hydra, and compares them with the values that the job states."""

import argparse
import json
import os

with open(os.environ["EXPECTED"], encoding="utf-8") as file:
    expected = json.load(file)


def same(given, wanted):
    if isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(same(given[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(same, given, wanted))
    # A whole float is written without a point.
    if isinstance(wanted, float) and type(given) is int:
        given = float(given)
    return type(given) is type(wanted) and given == wanted


def report(received):
    wrong = {key: received.get(key) for key in expected if not same(received.get(key), expected[key])}
    print("received", len(received), "wrong", ascii({key: (wrong[key], expected[key]) for key in wrong}))


def reader(value):
    if isinstance(value, bool):
        return {"True": True, "False": False}.__getitem__
    return json.loads if isinstance(value, dict | list) else type(value)


def with_argparse(lists):
    parser = argparse.ArgumentParser()
    for key, value in expected.items():
        if key.startswith("switch"):
            options = {"action": "store_true"}
        elif not key.startswith("list") or lists == "JSON":
            options = {"type": reader(value)}
        elif lists == "Comma":
            options = {"type": lambda text, read=reader(value[0]): list(map(read, text.split(",")))}  # noqa: B008
        else:
            options = {
                "type": reader(value[0]),
                **({"nargs": "+"} if lists == "Words" else {"action": "append"}),
            }
        parser.add_argument(f"--{key}", dest=key, **options)
    report(vars(parser.parse_args()))


def with_hydra():
    import hydra
    from omegaconf import OmegaConf

    hydra.main(version_base=None)(lambda config: report(OmegaConf.to_container(config, resolve=True)))()


match os.environ["FORM"]:
    case "Hydra":
        with_hydra()
    case "None":
        report(json.loads(os.environ["MUSTER_HYPERPARAMETERS"]))
    case lists:
        with_argparse(lists)
