"""`octavo bench isolation` runs, on its cheapest load. Its times are not checked."""

import json

from tests.support.programs import run_octavo


def test_a_load_is_reported_with_what_the_other_tenants_saw():
    result = run_octavo("bench", "isolation", "--only", "190 deep", "--json")
    assert result.stdout, result.stderr
    (row,) = json.loads(result.stdout)
    assert (row["outcomes"], row["num_failed_short_requests"]) == ({"400": 4}, 0)
    assert row["longest_gap_seconds"] > 0 and min(row["longest_wait_seconds"].values()) > 0
    assert list(row["peak_growth_mib"]) == ["gateway", "scheduler", "worker", "children"]
