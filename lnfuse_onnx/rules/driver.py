"""Go through a model: recognise each norm, let the rules plan it, and emit it or say why not."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from ..base.errors import LnfuseError, first_line
from ..base.limits import OLDEST_OPSET
from ..emit.emitter import Emitter
from ..emit.operators import DOMAIN
from ..graph.build import Builder
from ..graph.facts import Fact
from ..graph.graph import Graph, Node
from ..graph.model import Model
from ..graph.site import Boundary, Declined, Refusal, Site, free_inputs, locate, prefix
from ..graph.sizes import Dim, Size, static, unknown
from ..match.pattern import Match, Matcher
from ..options import Options
from ..recognise import core, surroundings
from ..recognise.norm import FUSED, Norm, of_fused
from . import RULES
from .custom import Rule
from .fusion import Fusion


class Rewriter:
    def __init__(self, model: Model, options: Options) -> None:
        self.options = options
        self.opset = options.opset or model.opset
        """The lowest opset that the output can have, given what has been emitted so far."""
        self._rules = [rule for rule in RULES if rule.default or rule.name in options.enable]
        # A function that nothing calls never runs, and lnfuse's own is a finished fusion.
        self._graphs = [
            graph
            for graph in model.graphs
            if graph.key[:1] != ("training",) and graph.root.key[1:2] != (DOMAIN,)
            if graph.root is model.main or graph.root.calls
        ]

    def run(self) -> list[Site]:
        """Edit the model, and give every site, in the order of the graph."""
        sites = [site for rule in self.options.rules for site in self._custom(rule)]
        for graph in self._graphs:
            sites += sorted(self._norms(graph), key=lambda site: site.before[-1].position)
        return sites

    def _norms(self, graph: Graph) -> Iterator[Site]:
        claimed: set[Node] = set()
        for anchor in core.anchors(graph):
            if anchor in claimed:
                continue
            norms, miss = core.examine(anchor)
            if (norms or miss) and graph.opset < OLDEST_OPSET:
                raise LnfuseError(
                    f"its opset is {graph.opset}, and lnfuse reads opsets from {OLDEST_OPSET} on. "
                    "Convert it with onnx.version_converter first"
                )
            sites = [site for norm in norms if (site := self._fuse(norm))]
            if miss and all(site.refusal for site in sites):
                sites = [self._missed(graph, miss, sites)]
            claimed.update(node for site in sites for node in site.before)
            yield from sites
        if any(not rule.default for rule in self._rules):
            for node in [node for node in graph.nodes if node.op in FUSED][::-1]:
                norm = of_fused(node) if node in graph.nodes and not node.fresh else None
                if norm and (site := self._fuse(norm)):
                    yield site

    def _missed(self, graph: Graph, miss: core.LookAlike, as_rms: list[Site]) -> Site:
        nodes = graph.between([miss.source], [miss.output])
        location, refusal = locate(nodes), miss.refusal
        for other in (site.refusal for site in as_rms):
            if other and other.code == "opset-too-low":
                remedy = f"The part after the subtraction is an RMSNorm. {other.remedy}"
                refusal = refusal._replace(remedy=remedy)
            elif other and other.code == "excluded":
                refusal = other
        return Site(location, nodes, refusal=self._excluded(location) or refusal)

    def _fuse(self, norm: Norm) -> Site | None:
        """Emit the first plan that the target takes. An operator that stays is no site."""
        graph = norm.graph
        nodes = graph.between([norm.source], [norm.output])
        site = Site(locate(nodes), nodes)
        extents = surroundings.extents(norm)
        for rule in self._rules if extents else ():
            if not (fusion := rule.plan(extents)):
                continue
            site.rule = rule.name
            if rule.name in self.options.disable:
                site.refusal = Refusal("rule-disabled", f"{rule.name} is disabled", "that rule")
            elif not (excluded := self._excluded(site.location)):
                try:
                    return self._emit(site, fusion)
                except Declined as declined:
                    site.refusal = declined.refusal
                    continue
            else:
                site.refusal = excluded
            break
        if norm.fused and not (site.refusal and site.rule == "group-norm"):
            return None
        found = "a Reshape inside it has no partner, or splits a normalised axis"
        site.refusal = site.refusal or Refusal("unknown-form", found, "whole axes", nodes[-1])
        return site

    def _emit(self, site: Site, fusion: Fusion) -> Site:
        graph, options = fusion.norm.graph, self.options
        emitter = Emitter(fusion, prefix(site.before), options.target, options.opset)
        build = emitter.run()
        outputs = [fusion.output, *([fusion.norm.source] if emitter.keeps_sum else [])]
        site.boundary = _boundary(fusion, outputs)
        site.before = graph.between(site.boundary.inputs, outputs)
        site.after = build.replace([graph.producers[name] for name in outputs])
        site.op, site.refusal = emitter.operator.name, None
        self.opset = max(self.opset, build.opset)
        return site

    def _excluded(self, location: str) -> Refusal | None:
        for glob in self.options.exclude:
            if glob == location or fnmatchcase(location, glob):
                return Refusal("excluded", f"its location matches '{glob}'", "no such --exclude")
        return None

    def _custom(self, rule: Rule) -> list[Site]:
        matcher, sites = Matcher(rule.pattern), []
        try:
            for graph in self._graphs:
                found = []
                for node in list(graph.nodes)[::-1]:  # so the longest match of a chain wins
                    for match in matcher.at(node) if node in graph.nodes else ():
                        if rule.check is None or rule.check(match):
                            found.append(self._apply(rule, match))
                            break
                        matcher.reject(match, "the rule's check rejects the match")
                sites += found[::-1]
        except LnfuseError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise LnfuseError(f"the rule '{rule.name}' raised {cause}. Mend the rule") from error
        if sites:
            return sites
        miss = matcher.furthest
        refusal = Refusal("rule-not-matched", str(miss), "a whole match", miss.node)
        nodes = sorted(miss.matched, key=lambda node: node.position)
        return [Site(locate(nodes) if nodes else "", nodes, rule.name, refusal=refusal)]

    def _apply(self, rule: Rule, match: Match) -> Site:
        graph, root = match.graph, match.nodes[0]
        nodes = sorted(match.nodes, key=lambda node: node.position)
        site = Site(locate(nodes), nodes, rule.name, refusal=self._excluded(locate(nodes)))
        opset = rule.opset or graph.opset
        if not site.refusal and opset > (self.options.opset or opset):
            found = f"the output's opset is {self.options.opset}"
            site.refusal = Refusal("opset-too-low", found, f"{opset} for the rule {rule.name}")
        if not site.refusal and any(map(graph.is_needed, root.outputs[1:])):
            found = f"more than the first result of {root} is read"
            site.refusal = Refusal("rule-not-matched", found, "one result to replace", root)
        if site.refusal:
            return site
        build = Builder(graph, prefix(nodes))
        result = rule.replace(build, match)
        if not isinstance(result, str):
            raise TypeError("replace must return the name of the new result")
        build.finish(result, root.outputs[0])
        inputs = free_inputs(nodes)
        site.boundary = Boundary(graph.key, inputs, root.outputs[:1], data=len(inputs))
        site.after = build.replace([root], opset)
        site.op = site.after[-1].proto.op_type
        self.opset = max(self.opset, opset)
        return site


def _boundary(fusion: Fusion, outputs: list[str]) -> Boundary:
    norm, graph = fusion.norm, fusion.norm.graph
    inputs = {name: graph.fact(name) for name in fusion.addends or [norm.source]}
    data = len(inputs)
    if norm.open:
        inputs[norm.source] = Fact(norm.types[0], (unknown(), unknown(), *norm.shape))
    frame = (inputs.get(norm.source) or graph.fact(norm.source)).shape or ()
    lengths: dict[str, Dim] = dict(norm.lengths)
    for part in (norm.scale, norm.bias):
        for tensor in part.tensors():
            shape = graph.fact(tensor.name).shape
            inputs.setdefault(tensor.name, Fact(tensor.dtype, frame if shape is None else shape))
        for leaf in (part, *part.tensors()):
            for pair in zip((leaf.shape or ())[::-1], frame[::-1], strict=False):
                for one, other in (pair, pair[::-1]):
                    if isinstance(one, Size) and one.symbol and other not in (1, one):
                        lengths.setdefault(one.symbol, other)
                        break
    fixed = [*fusion.along, *norm.scale.axes, *norm.bias.axes]
    dynamic = norm.axes if static([norm.length(axis) for axis in norm.axes]) is None else ()
    return Boundary(graph.key, inputs, outputs, data, lengths, fixed, dynamic, norm.lengths)
