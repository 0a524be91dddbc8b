"""An alarm or a graph on a metric that nothing emits stays quiet for ever."""

import json
import re
from pathlib import Path

from onceward import Outcome
from onceward.local import LocalStack


def test_alarms_and_graphs_name_metrics_that_the_functions_emit():
    with LocalStack.from_template(Path(__file__).parents[2] / "template.yaml") as stack:
        stack.send({"type": "open", "account_id": "a"}, "not json", to="transfers")
        stack.inject("server error", "PublishBatch", times=None)
        stack.inject("server error", "PutItem", function="relay", times=8)
        lines = [line for each in stack.drain() for line in each.output.splitlines()]
        alarms = [each.properties for each in stack.blueprint.of_type("AWS::CloudWatch::Alarm")]
        dashboard = json.loads(stack.blueprint.resources["Dashboard"].properties["DashboardBody"])

    emitted = [
        [group["Namespace"], metric["Name"], *(x for name in names for x in (name, line[name]))]
        for line in (json.loads(line) for line in lines if line.startswith('{"_aws"'))
        for group in line["_aws"]["CloudWatchMetrics"]
        for names in group["Dimensions"]
        for metric in group["Metrics"]
    ]
    rows = [row for widget in dashboard["widgets"] for row in widget["properties"]["metrics"]]
    rows += [[a["Namespace"], a["MetricName"], *a["Dimensions"][0].values()] for a in alarms]
    ours = [row for row in rows if row[0] == "Onceward"]
    assert len(ours) == 5
    assert [row for row in ours if row not in emitted] == []

    searches = " ".join(row[0]["expression"] for row in rows if isinstance(row[0], dict))
    graphed = set(re.findall(r'MetricName="(\w+)"', searches))
    assert graphed == {outcome.value.title() for outcome in Outcome} | {"Conflicts", "Throttles"}
