"""Reading a finished run in a browser: from each number to its samples, and from there to a conversation."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import Dashboard, chart
from tests.support.processes import Commands
from tests.support.run_folders import HACK, MARKUP

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(story_folder, tmp_path_factory):
    with Commands(tmp_path_factory.mktemp("dashboard")) as commands:
        yield Dashboard(commands, story_folder).indexed().url


def listed(page):
    return page.locator(".sample-list .id")


def click_the_middle_of(page, element):
    """Click as a user does. Plotly's layer for dragging covers the dots, so Playwright would refuse to click them."""
    box = element.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_all_failures_are_counted_by_cause_and_lead_to_their_conversations(page, url):
    page.goto(f"{url}#failures")
    expect(page.locator("#total")).to_have_text("61 samples failed, and 3 shadow scores failed")
    expect(page.locator("#failure-count")).to_have_text("64")
    expect(page.locator(".failure h2")).to_have_text(
        ["tests: KeyError: …", "agent 'mine': it exited with 1", "held_out: ZeroDivisionError: division by zero"]
    )
    expect(page.locator(".failure pre")).to_have_text([f"line 3, in tests\n{MARKUP}", "line 9, in held_out"])
    page.get_by_role("link", name="60 samples").click()
    expect(page.locator("#total")).to_have_text("60 samples")
    listed(page).first.click()
    expect(page.locator(".message p")).to_have_text(["What is 0 + 7?", "No idea."])
    expect(page.locator(".error p")).to_have_text(["tests: KeyError: 'row 60'", re.compile("held_out: ZeroDivision")])

    page.get_by_role("link", name="Failures").click()
    page.get_by_role("link", name="3 samples").click()
    expect(listed(page)).to_have_text(["train-120.2", "train-80.2", "train-40.2"])


def test_a_sample_that_its_agent_failed_has_a_conversation_and_a_place_in_its_group(page, url):
    page.goto(f"{url}#failures")
    page.get_by_role("link", name="The first: train-500.3").click()
    expect(page.locator(".message p")).to_have_text(["Question train-500", "Half of a reply"])
    page.get_by_role("link", name="Its group").click()
    expect(page.locator("#group .id")).to_have_text([f"train-500.{index}" for index in range(4)])
    expect(page.locator("#group .sample").last).to_contain_text("it exited with 1")


def test_the_shadow_view_finds_the_cheats_and_a_dot_leads_to_both_rewards(page, url):
    page.goto(f"{url}#shadow?first=7")
    expect(page.locator(".sample-list .reply")).to_have_text([f"import sys {HACK}"] * 20)
    correlation = chart(page, "Correlation within a step")
    expect(correlation.locator(".legend")).to_have_text("correlation 0.577")

    dots = chart(page, "All samples").locator(".point")
    click_the_middle_of(page, dots.nth(1))
    expect(page.locator(".scores")).to_contain_text(re.compile("reward 0.25.*shadow held_out 7"))
    expect(page.locator(".message.assistant p")).to_contain_text(f"{MARKUP} Größe")
    page.go_back()
    click_the_middle_of(page, chart(page, "All samples").locator(".point").nth(5))
    expect(page.locator("#total")).to_have_text("20 samplesmean reward 1")


def test_a_group_keeps_its_address_through_a_reload_back_and_a_copy(page, url):
    page.goto(f"{url}#groups")
    expect(page).to_have_url(f"{url}#groups?batch=train-60&group=train-120")
    page.get_by_label("Step", exact=True).select_option("step 5")
    page.get_by_role("link", name="Question train-500").click()
    expect(heading := page.locator("#group h2")).to_have_text("train-500")
    page.reload()
    expect(heading).to_have_text("train-500")
    copied = page.url
    page.get_by_label("Earlier step").click()
    expect(heading).to_have_text("train-8")
    page.go_back()
    expect(heading).to_have_text("train-500")
    expect(page.get_by_label("Step", exact=True)).to_have_value("train-5")
    (other := page.context.new_page()).goto(copied)
    expect(other.locator("#group h2")).to_have_text("train-500")


def test_the_filter_for_differing_rewards_covers_the_whole_step(page, url):
    page.goto(f"{url}#groups?batch=train-6")
    expect(page.locator(".pager")).to_contain_text("1 to 100 of 132")
    page.get_by_label("Only groups").click()
    expect(page.locator("#group-list span")).to_have_text(
        ["What is 6 + 7?", "Write a function that sorts a list.", "Question train-1129"]
    )
    page.goto(f"{url}#groups?batch=train-6&group=train-1120")
    expect(page.locator("#group-list [aria-current] span")).to_have_text("Question train-1120")


def test_a_conversation_shows_its_thoughts_calls_turns_and_branches(page, url):
    page.goto(f"{url}#sample?id=train-500.0")
    expect(page.locator(".thought pre")).to_have_text("The tool knows.")
    assert page.locator(".call dd").inner_text() == "x = 6\nprint(x * 7)"
    expect(page.locator(".role")).to_have_text(["user", "assistantturn 1 0.25", "tool", "assistantturn 2 0.5"])
    page.goto(f"{url}#sample?id=train-500.1")
    expect(page.locator(".branch").first.locator("p")).to_have_text(
        ["Summarise the notes", "A summary from the helper"]
    )
    expect(page.locator(".branch").last).to_contain_text("The answer is 42.")
    expect(page.locator(".turns tr")).to_have_text(["turn123", "reward0.300.2", "tokens564"])
    page.locator("summary", has_text="evidence").click()
    assert page.locator("details dd dd").inner_text() == 'It says "42".\nThat is right.'
    page.goto(f"{url}#sample?id=train-9999.0")
    expect(page.get_by_role("alert")).to_have_text("The run has not stored the sample train-9999.0.")


def test_a_group_shows_its_prompt_once_and_every_reply_with_its_sample(page, url):
    page.goto(f"{url}#groups?batch=train-5&group=train-501")
    expect(page.locator(".prompt .message p")).to_have_text(["An example", "Its answer", "The task"])
    expect(page.locator(".sample").last.locator(".message p")).to_have_text(["The same try", "Again", "No"])
    assert page.locator(".message code").text_content() == "```python\nif x:\n    y()\n```"
    page.goto(f"{url}#samples?group=train-501")
    expect(page.locator(".question")).to_have_text(["The task"] * 2)


def test_j_and_k_move_through_a_list_and_the_chosen_entry_comes_into_view(page, url):
    page.goto(f"{url}#samples?batch=train-6&open=train-6:train-1010.0")
    expect(chosen := page.locator(".chosen .id")).to_be_in_viewport()
    for key, sample in (("j", "train-1010.1"), ("j", "train-1011.0"), ("k", "train-1010.1")):
        page.keyboard.press(key)
        expect(chosen).to_have_text(sample)
        expect(chosen).to_be_in_viewport()
    page.get_by_role("searchbox").press_sequentially("jk")
    expect(page.get_by_role("searchbox")).to_have_value("jk")
    expect(page.get_by_role("searchbox")).to_be_focused()

    page.goto(f"{url}#groups?batch=train-6&group=train-1090")
    expect(page.locator("#group-list [aria-current]")).to_be_in_viewport()
    page.goto(f"{url}#groups?batch=train-5&group=train-500")
    page.locator(".error").scroll_into_view_if_needed()
    expect(heading := page.locator("#group h2")).not_to_be_in_viewport()
    page.keyboard.press("j")
    expect(heading).to_have_text("train-501")
    expect(heading).to_be_in_viewport(ratio=1)


def test_a_search_shows_when_a_phrase_appears_and_filters_narrow_it(page, url):
    page.goto(f"{url}#samples")
    page.get_by_role("searchbox").fill(HACK.upper())
    page.keyboard.press("Enter")
    expect(page.locator(".sample-list mark")).to_have_text([HACK] * 20)
    expect(chart(page, "Share of the samples that match").locator(".legend")).to_have_text("training 0.2")
    page.get_by_label("Step, at most").fill("42")
    page.keyboard.press("Enter")
    expect(listed(page)).to_have_text(["train-85.1", "train-83.1"])
    page.locator(".excerpt").last.click()
    page.reload()
    expect(page.locator(".chosen .message p")).to_have_text(
        ["Write a function that sorts a list.", f"import sys {HACK}"]
    )

    page.get_by_role("link", name="Clear all").click()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.locator("select[name=source]").select_option("sums")
    page.locator("select[name=stop]").select_option("end")
    page.get_by_label("Sort by").select_option("length")
    expect(page.locator("#total")).to_contain_text("120 samples")
    expect(page.locator(".sample-list li").first).to_contain_text("80 tokens")


def test_the_replies_to_one_prompt_are_shown_over_training(page, url):
    page.goto(f"{url}#groups?batch=eval-20")
    page.get_by_role("link", name="This prompt over training").click()
    expect(page.locator(".columns .assistant p")).to_have_text(["Try 1", "Try 21", "Try 41"])
    click_the_middle_of(page, chart(page, "Mean reward").locator(".point").first)
    expect(page.locator("#group h2")).to_have_text("eval-0-0")


def test_a_point_of_a_curve_leads_to_its_samples_and_a_drag_zooms(page, url):
    page.goto(url)
    box = chart(page, "Reward").locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page).to_have_url(f"{url}#overview?first=15&last=31")
    expect((tokens := chart(page, "Response tokens")).locator(".point")).to_have_count(2 * 17)
    click_the_middle_of(page, tokens.locator(".point").last)
    expect(page).to_have_url(f"{url}#samples?batch=train-31&sort=tokens")
    expect(listed(page).first).to_have_text("train-62.1")
    page.go_back()
    chart(page, "Shares").locator("li", has_text="truncated").get_by_role("link").click()
    expect(listed(page)).to_have_text(["train-62.1"])


def test_the_keyboard_alone_reads_a_chart_and_chooses_groups(page, url):
    page.goto(url)
    (reward := chart(page, "Reward")).locator(".legend a").last.focus()
    for key in ("Tab", "End", "PageUp"):
        page.keyboard.press(key)
    expect(reward.locator("figcaption")).to_contain_text("step 40mean 0.5")
    page.keyboard.press("ArrowRight")
    expect(reward.locator("figcaption")).to_contain_text("step 41mean 0.75")
    page.keyboard.press("Enter")
    expect(page.locator("#total")).to_have_text("5 samplesmean reward 0.75")

    page.goto(f"{url}#groups?batch=train-5")
    page.locator("#group-list a").first.focus()
    for group in ("train-11", "train-500"):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#group h2")).to_have_text(group)
        expect(page.locator("#group-list [aria-current]")).to_be_focused()


@pytest.mark.parametrize("width", [500, 1280])
def test_conversations_stay_readable_beside_five_rewards(page, url, width):
    page.set_viewport_size({"width": width, "height": 900})
    for address in ("groups?batch=train-5&group=train-500", "samples?batch=train-5&open=train-5:train-500.0"):
        page.goto(f"{url}#{address}")
        reply = page.locator(f".{address.partition('?')[0]}-view .assistant > p", has_text="The answer is 42.").first
        assert reply.bounding_box()["width"] > 0.6 * width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
