"""The stages that one family goes through."""

from collections.abc import Iterator

from benchmarks.survey import groups, trace
from benchmarks.survey.count import count_norms
from benchmarks.survey.summary import Result, found


def findings(family: groups.Family) -> Iterator[Result]:
    yield {"stage": "build"}
    group = groups.load(family.group)
    model = group.build(family.name)
    yield {"stage": "count", "model": type(model).__name__}
    ran = count_norms(group, model)
    yield {"ran": ran}
    if not ran:  # as in most convolutional networks: no site could pair with anything
        return
    yield {"stage": "explain"}
    explained = trace.explained(group, model)
    yield {"explained": explained}
    if explained.keys() & {"error", "stopped"} or len(found(ran, explained)) < ran.total():
        yield {"stage": "trace on zeros"}
        on_zeros = trace.on_zeros(group, model)
        yield {"on_zeros": on_zeros}
        if "error" in explained or "error" in on_zeros:
            yield {"stock_on_zeros": trace.on_zeros(group, model, with_our_pass=False)}
