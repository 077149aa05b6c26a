"""Each example in docs/reasons.md is built, and must be left with the code of its row."""

import graphlib
import re
import shlex

import onnx
import pytest

from lnfuse_onnx import Rule, fuse, op
from lnfuse_onnx.base.codes import REMEDIES
from tests.support import ROOT, run

PAGE = (ROOT / "docs" / "reasons.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^\| `([a-z-]+)` \| .+? \| (.+?) \|", PAGE, re.MULTILINE))


def block(language):
    [text] = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


def changed(changes):
    """The page's LayerNorm with these nodes and inputs, and the options among the changes."""
    nodes, inputs, options = {}, {}, {}
    for line in ["float[8,8,8] x", *block("onnx").splitlines(), *changes]:
        if line.startswith("--"):
            flag, value = shlex.split(line)
            options[flag.removeprefix("--")] = value
        elif " = " in line:
            nodes[line.split()[0]] = line
        else:
            name = line.split()[-1]
            inputs[name] = line
            nodes.pop(name, None)
    reads = {name: onnx.parser.parse_node(line).input for name, line in nodes.items()}
    order = graphlib.TopologicalSorter(reads).static_order()
    body = "\n".join(nodes[name] for name in order if name in nodes)
    output_type = inputs["x"].split()[0]
    signature = f"example ({', '.join(inputs.values())}) => ({output_type} y)"
    text = f'<ir_version: 8, opset_import: ["": 18]> {signature} {{ {body} }}'
    return onnx.parser.parse_model(text), options


def test_every_code_has_an_example():
    assert set(EXAMPLES) == set(REMEDIES)


def test_the_unchanged_norm_is_fused():
    before, _ = changed([])
    assert [site["status"] for site in fuse(before, verify="none").report["sites"]] == ["fused"]


@pytest.mark.parametrize("code", sorted(set(EXAMPLES) - {"rule-not-matched"}))
def test_an_example_gets_its_code(code):
    before, options = changed(re.findall("`(.+?)`", EXAMPLES[code]))
    sites = fuse(before, verify="none", **options).report["sites"]
    assert [site.get("code") for site in sites] == [code]


def test_the_example_of_a_rule_that_matches_nowhere():
    before, _ = changed([])
    rule = Rule("mine", op("Tanh", "x"), lambda build, match: match["x"])
    sites = fuse(before, verify="none", rules=[rule]).report["sites"]
    assert [site["code"] for site in sites if site["rule"] == "mine"] == ["rule-not-matched"]


def test_the_sample_is_what_the_command_prints():
    assert block("text") in run(ROOT / "models" / "mixed.onnx", "--verify", "none").stdout
