"""Flags, tables, and the report in a real browser."""

from pathlib import Path

import numpy as np
import pytest
from selenium.webdriver.common.by import By

from sshnn_components import phantoms
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.files import write_csv
from sshnn_components.outputs.cases import Case, rank_cases
from sshnn_components.outputs.reports import write_inference_report
from sshnn_components.protocols import FrameMeasurements, ScanResult, flags
from tests.commands import read_table
from tests.heart_masks import ECHO_PROTOCOL, MRI_PROTOCOL

MARKUP_NAME = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize("protocol", [MRI_PROTOCOL, ECHO_PROTOCOL])
def test_mask_checks_flag_a_damaged_mask_and_not_a_whole_one(protocol):
    heart = (
        phantoms.create_echo_phantom(0)(0)[1].T[None]
        if protocol is ECHO_PROTOCOL
        else phantoms.create_short_axis_phantom(0)(0)[1].T
    )
    middle = int(np.argwhere(heart == protocol.anatomy.get_class_index("lv"))[:, 2].mean())
    check_mask = protocol.checks.check_mask
    open_ring = np.where((heart == 2) & (np.arange(heart.shape[2]) > middle), 0, heart)
    assert list(check_mask(heart)) == []
    assert list(dict(check_mask(open_ring))) == [flags.BROKEN_MYOCARDIAL_RING()]
    assert flags.CUT_BY_IMAGE_EDGE(structure="LV") in dict(check_mask(heart[..., :middle]))
    assert (flags.is_empty(heart), flags.is_empty(0 * heart)) == (False, True)


def test_a_jump_is_distinguished_from_a_heartbeat():
    beat = 100 + 40 * np.cos(np.linspace(0, 2 * np.pi, 12))
    assert flags.find_outlier_frame(beat) is None
    assert flags.find_outlier_frame(beat * np.where(np.arange(12) == 3, 0.6, 1)) == 3


def test_text_cannot_run_as_a_spreadsheet_formula(tmp_path):
    write_csv(tmp_path / "t.csv", ["case", "=x"], [{"case": '=HYPERLINK("a"),\nb', "=x": -1.5}])
    assert read_table(tmp_path / "t.csv") == [{"case": '\'=HYPERLINK("a"),\nb', "'=x": "-1.5"}]


def make_cases(entries):
    """Each entry is a name, the LV's volume at ED, the uncertainty and the flags."""
    cases = []
    for name, edv, uncertainty, scan_flags in entries:
        curve = [edv, 0.4 * edv, edv]
        result = ScanResult(
            FrameMeasurements([[volume, 90.0, volume] for volume in curve], curve, {}), uncertainty, scan_flags
        )
        members, values = [(ScanRecord(Path(name), name, name, name), result)], {"lv_edv_ml": edv} if edv else {}
        cases.append(Case(name, members, values, scan_flags, uncertainty=uncertainty, protocol=MRI_PROTOCOL))
    rank_cases(cases, {"known"})
    return cases


def test_the_most_uncertain_unlabelled_case_is_next_to_label():
    entries = [
        ("a", 9.0, 0.1, []),
        ("b", 9.0, 0.2, []),
        ("known", 9.0, 0.3, []),
        ("blank", 0.0, 1.0, [flags.BLANK_IMAGE()]),
    ]
    assert [case.label_next_rank for case in make_cases(entries)] == [2, 1, 3, None]


def test_a_report_on_thousands_of_cases_stays_small(tmp_path):
    cases = make_cases((f"case {index}", 100.0, 0.1, []) for index in range(3000))
    write_inference_report(tmp_path / "r.html", cases, MRI_PROTOCOL, lambda record: "A" * 15_000, [], [], False)
    assert (tmp_path / "r.html").stat().st_size < 6e6
    assert (tmp_path / "r.html").read_text().count('<td class="text name">') == 3000


def test_the_table_puts_flagged_cases_first_and_sorts_on_a_click(browser, tmp_path):
    entries = [
        ("p10", 95.0, 0.02, []),
        ("p9", 120.0, 0.04, []),
        (MARKUP_NAME, 200.0, 0.01, [flags.BROKEN_MYOCARDIAL_RING()]),
    ]
    cases = make_cases([*entries, ("with no heart", 0.0, 1.0, [flags.BLANK_IMAGE()])])
    write_inference_report(tmp_path / "r.html", cases, MRI_PROTOCOL, lambda record: "", ["<i>bad</i>"], [], False)
    browser.get((tmp_path / "r.html").as_uri())

    def get_names_sorted_by(heading=None):
        if heading:
            browser.find_element(By.XPATH, f"//button[text()='{heading}']").click()
        return [cell.text for cell in browser.find_elements(By.CSS_SELECTOR, "td.name")]

    assert get_names_sorted_by() == ["with no heart", MARKUP_NAME, "p9", "p10"]
    assert get_names_sorted_by("LV EDV (ml)") == ["p10", "p9", MARKUP_NAME, "with no heart"]
    assert get_names_sorted_by("LV EDV (ml)") == [MARKUP_NAME, "p9", "p10", "with no heart"]
    assert get_names_sorted_by("Case") == [MARKUP_NAME, "p9", "p10", "with no heart"]
    text = browser.find_element(By.TAG_NAME, "body").text
    assert "not for diagnosis" in text
    assert "<i>bad</i>" in text
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
