import concurrent.futures
import contextlib
import json
import random
import subprocess
import sys

import pytest
from support import find_real_data, get_output, write_jsonl

from prm.data.formats import read_problems, read_samples
from prm.data.records import grade
from prm.grading import algebra, equivalence, numbers, quick
from prm.grading.equivalence import get_answer_key, is_equivalent
from prm.grading.extraction import extract_answer

EQUAL = [
    (r"\frac{2}{5}", "0.4"), (r"\frac 27", "2/7"), (r"5\frac{1}{2}", "11/2"), ("9 1/4", "9.25"),
    ("42,500", "42500"), (r"1,\!000", "1 000"), (r"\$8.50", "8.5"), ("12", r"12 \text{ cm}^2"),
    (r"4\text{ cm}", "4 centimeters"), (r"30^\circ", "30°"), ("2000000", r"2\text{ million}"),
    (r"0.\overline{3}", r"\frac13"), ("1e-3", "0.001"), (r"\sqrt{8}", "2√2"),
    (r"\sqrt[3]{-8}", "-2"),
    (r"\frac{1}{\sqrt2+1}", "sqrt(2)-1"), ("(1+i)^2", "2i"), ("(x+1)^2", "x²+2x+1"),
    (r"\sin^2 x + \cos^2 x", "1"), (r"\log_2 8", "3"), (r"\ln 4", r"2\ln 2"), ("|-3|", "3"),
    (r"\left[ 2, \infty \right)", r"[2,+\infty)"), (r"(-\infty,3]", r"x \leq 3"),
    (r"(-\infty,1)\cup(4,\infty)", r"x>4 \text{ or } x<1"), ("1, 5", r"5 \text{ and } 1"),
    (r"\frac{1\pm\sqrt5}{2}", r"\frac{1-\sqrt5}2, \frac{1+\sqrt5}2"), ("(3,2)", "y=2, x=3"),
    ("2x+y=4", "y = 4-2x"), ("y=2x", "2x"), ("k = 7", "7"), (r"\text{(A)}", "A"), ("0", "0.0"),
    (r"\text{East}", "east"), (r"\text{7:15 p.m.}", "7:15 PM"), (r"\binom{5}{2}", "10"),
    (r"\begin{pmatrix}1\\.5\end{pmatrix}", r"\begin{bmatrix} 1 \\ \frac12 \end{bmatrix}"),
    (r"\sqrt2", "2^0.5"), ("5", r"5\,\mathrm{m}"), ("5", "5cm"), ("5", "5 Apples"), ("7", "f(2)=7"),
    (r"\frac16", r"\frac{\frac12}{3}"), ("120000", "1.2e+5"), ("120000", "1.2 x 10^5"),
    (r"9\text{ square cm}", r"9\text{ cm}^2"), ("2,3", r"\boxed{3} and \boxed{2}"),
]  # fmt: skip
DIFFERENT = [
    ("3,8", "38"), ("10^{-40}", "10^{-41}"), ("10^{90}+1", "10^{90}"), (r"\sqrt2", "1.41421356237"),
    (r"10^{99}+\sqrt2", r"10^{99}+\sqrt3"), ("4", r"4\text{ thousand}"), ("4", r"4\text{ or more}"),
    ("4", "4 or 5"), ("4", "4!"), ("4", "4i"), ("4", r"4\pi"), ("4", "4x"), ("4", "x>4"),
    (r"4\text{ cm}", r"4\text{ m}"), ("x=4", "y=4"), ("x=1,y=2", "x=2,y=1"), ("|x|", "x"),
    (r"\sqrt{x^2}", "x"), ("(1,2)", "(2,1)"), ("(1,2]", "(1,2)"), ("1,1,2", "1,2"), ("Ron", "Nor"),
    ("1:2", "2:4"), ("101_2", "101_3"), ("x(x+1)^2", "x^2(x+1)^2"), ("1/0", "2/0"), ("", ""),
    ("12", "1 2"), ("1=1", "2=2"), (r"\infty", r"-\infty"), ("5", "2+2=5"), ("x<1", r"x\le 1"),
    ("0.5", "2^0.5"), ("5", r"5\text{ sixths}"), ("3", "3 out of four"), ("(1,2)", "(y=1,x=2)"),
    (r"\$5", r"\$5\text{ cents}"), ("5", r"\boxed{4} or \boxed{5}"), ("0.2", "2e-1"),
    (r"5\text{ m/s}", r"5\text{ s/m}"), (r"\pi", r"\pi^\circ"),
]  # fmt: skip
HUGE = [
    "7^{7^{7^{7}}}", "(10^{9})!", "{" * 5000 + "2" + "}" * 5000, "9" * 10**6, r"\sin(9^{9^{9^9}})",
    r"\binom{10^{12}}{10^{11}}", r"\gcd(9^{9^{9}}, 2)", "|" * 30 + "x" + "|" * 30, "1e999999999",
]  # fmt: skip


@pytest.mark.parametrize("pair", EQUAL)
def test_spellings_of_one_answer_are_equal(pair):
    assert is_equivalent(*pair) and is_equivalent(*pair[::-1])


@pytest.mark.parametrize("pair", DIFFERENT)
def test_different_answers_are_not(pair):
    assert not is_equivalent(*pair) and not is_equivalent(*pair[::-1])


def test_huge_answers_are_rejected_from_any_thread_and_the_next_call_works():
    pairs = [("3", answer) for answer in HUGE] + EQUAL + DIFFERENT
    equivalence._parse_short.cache_clear()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        verdicts = list(threads.map(lambda pair: is_equivalent(*pair), pairs))
    assert verdicts == [pair in EQUAL for pair in pairs]


@pytest.mark.parametrize("suffix", [r"\text{k}", " xyz", r"\mathrm{ab}", " theta"])
def test_only_the_reference_may_end_in_an_unfamiliar_unit(suffix):
    assert is_equivalent(f"5{suffix}", "5") and not is_equivalent("5", f"5{suffix}")


def test_code_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/made').touch()"
    assert not is_equivalent("1", code) and algebra.compute_signature(code, False) is None
    assert not list(tmp_path.iterdir())


def expression(rng, depth):
    if not depth:
        return rng.choice(["2", "7", "1.5", "x", "y", r"\pi", "i"])
    forms = [
        "({})+({})",
        "({})-({})",
        "({})*({})",
        r"\frac{{{}}}{{9+{}}}",
        r"\sqrt{{{}}}+{}",
        "({})^{{2}}*{}",
    ]
    return rng.choice(forms).format(
        expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    )


def test_the_quick_path_agrees_with_the_parser():
    rng = random.Random(0)
    for latex in (expression(rng, 2) for _ in range(150)):
        assert quick.compute_signature(latex, False) == algebra.compute_parsed_signature(
            latex, False
        ), latex


def test_the_quick_path_reads_functions_as_the_parser_does_or_leaves_them_to_it():
    names = [r"\sin", r"\sec", r"\ln", r"\arctan", r"\cos^{2}", r"\tan^{-1}", r"3\cot"]
    arguments = [" x", " 5x", r" 2\theta", " 7 e", "(x+1)", r"(\frac{\pi}{5})", r" 2\alpha", " 10"]
    endings = ["", "+1", r" \cos x", "/2", "^{2}", " y", r"\sqrt{2}", "(2)"]
    rng, read = random.Random(0), 0
    for _ in range(200):
        latex = "".join(map(rng.choice, (names, arguments, endings)))
        with contextlib.suppress(quick.NotQuickError, numbers.TooLargeError):
            assert quick.compute_signature(latex, False) == algebra.compute_parsed_signature(
                latex, False
            ), latex
            read += 1
    assert read > 50


@pytest.mark.parametrize("answer", [r"\ln^{i^2} x", r"\cot 0", r"1+\ln 0", r"2^{\ln 0}", r"\sin"])
def test_odd_uses_of_functions_are_wrong_and_break_nothing(answer):
    assert not is_equivalent("3", answer)


def test_a_forked_process_grades_with_workers_of_its_own():
    script = """
import multiprocessing
from prm.data.records import grade
def right(n):
    return next(grade([{"ground_truth_answer": str(n), "answer": f"|-{n}|"}]))["is_correct"]
assert right(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all(pool.map(right, range(2, 40)))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_rows_keep_their_order_and_verdicts_while_algebra_runs_behind():
    pairs = [(r"\log_2 8", "3"), *[("1", "2"), ("0.5", "1/2")] * 5000, ("|-5|", "5"), ("|-6|", "5")]
    equivalence._parse_short.cache_clear()
    rows = [{"ground_truth_answer": r, "answer": a, "n": n} for n, (r, a) in enumerate(pairs)]
    verdicts = [True, *[False, True] * 5000, True, False]
    assert [(row["n"], row["is_correct"]) for row in grade(rows)] == list(enumerate(verdicts))


@pytest.mark.parametrize(
    "text, answer",
    [
        ("So.\n\n# Answer\n\n7i - 2", "7i - 2"),
        (r"\boxed{1} no, $\boxed{\frac{1}{\{2}}$.", r"\frac{1}{\{2}"),
        (r"It is $\boxed 9$.", "9"),
        ("3*6=18\n#### 1,800", "1,800"),
        ("#### Step 1\nWork.\n#### Step 2\nMore work.", None),
        ("3*6=18\nA: 18", "18"),
        ("The answer is 2.5. I hope so.", "2.5"),
        ("The final answer is: $x^2$.", "x^2"),
        ("Then \\boxed{12", None),
        ("**Answer:** 18", "18"),
        ("### Final Answer\nThe answer is 18.", "18"),
        ("\\boxed{4}\n\n#### Verification", "4"),
        ("The answer is 5.\nThis answer is reasonable.", "5"),
        ("No end in sight", None),
    ],
)
def test_extraction(text, answer):
    assert extract_answer(text) == answer


def test_grade_keeps_fields_and_treats_zero_as_an_answer(tmp_path):
    rows = [{"answer": 0}, {"answer": " "}, {"text": r"\boxed{0}", "finish_reason": "length"},
            {"steps": ["The answer is 0"], "is_correct": False, "mine": [1]}]  # fmt: skip
    path = write_jsonl(tmp_path / "s.jsonl", [row | {"ground_truth_answer": "0"} for row in rows])
    graded = [json.loads(line) for line in get_output("grade", path).splitlines()]
    assert [(r["answer"], r["is_correct"]) for r in graded] == [
        (0, True),
        (" ", False),
        (None, False),
        ("0", True),
    ]
    assert graded[3]["mine"] == [1]


def test_the_hard_cases():
    for line in find_real_data("answer_equivalence/hard_cases.jsonl").read_text().splitlines():
        case = json.loads(line)
        assert is_equivalent(case["reference"], case["prediction"]) == case["equal"], case


def test_every_math_reference_equals_its_own_boxed_solution():
    for problem in read_problems(find_real_data("math/math500_test.jsonl")):
        assert get_answer_key(f"${problem['answer']} $") == get_answer_key(
            extract_answer(problem["solution"])
        )


def test_verdicts_equal_openais_on_gsm8k():
    samples = list(read_samples(find_real_data("pools/gsm8k_example_model_solutions.jsonl.gz")))
    assert len(samples) == 5276
    assert [s["is_correct"] for s in grade(samples)] == [s["is_correct"] for s in samples]
