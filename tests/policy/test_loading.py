"""Files as people save and type them, and the one line that a bad one gets."""

import random
from pathlib import Path

import pytest

from tests.support.policies import one_view, parse
from vsysfs.base.errors import BadInput
from vsysfs.policy.file.load import load_policy, parse_policy

MIB = 1024 * 1024
CLEAN = """\
version: 1
views:
  - name: a  # Bob's café
    match: {annotations: {team: "ml-*"}}
    gpus: [0, 1]
    rdma:
      link_layer: InfiniBand
    failover: true
"""


def meaning(data):
    policy = parse_policy(data if isinstance(data, bytes) else data.encode(), Path("policy.yaml"))
    return policy.views, policy.limit, policy.unmatched


def refusal(data):
    with pytest.raises(BadInput) as caught:
        meaning(data)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "no final newline": CLEAN.rstrip(),
    "markers": f"---\n{CLEAN}...\n",
    "trailing marker": f"{CLEAN}---\n",
    "yaml 1.1": f"%YAML 1.1\n---\n{CLEAN}",
    "indented": "".join(f"    {line}\n" for line in CLEAN.splitlines()),
    "tabs between": CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n\t# note\n"),
    "non-breaking spaces": CLEAN.replace(" ", "\u00a0"),
    "zero-width spaces": CLEAN.replace("gpus", "\u200bgpus"),
    "curly double quotes": CLEAN.replace('"ml-*"', "\u201cml-*\u201d"),
    "curly single quotes": CLEAN.replace('"ml-*"', "\u2018ml-*\u2019"),
    "yes": CLEAN.replace("true", "Yes"),
    "quoted": CLEAN.replace("true", "'true'").replace("[0, 1]", "['0', \"1\"]").replace("n: 1", "n: '1'"),
    "commas": CLEAN.replace("[0, 1]", "0,1"),
    "commas and spaces": CLEAN.replace("[0, 1]", "0, 1,"),
    "block list": CLEAN.replace("[0, 1]", "\n    - 00\n    - 01"),
    "case": CLEAN.replace("InfiniBand", "infiniband"),
    "ib": CLEAN.replace("InfiniBand", "[IB]"),
    "no version": CLEAN.replace("version: 1\n", ""),
    "lone view": CLEAN.replace("  - name", "    name"),
    "empty sections": CLEAN.replace("    failover", "      exclude:\n    failover") + "limit:\nclassify: ~\n",
    "json": '{\n\t"views": [{"name": "a", "match": {"annotations": {"team": "ml-*"}}, "gpus": [0, 1],\n'
    '\t\t"rdma": {"link_layer": "InfiniBand"}, "failover": true}]\n}',
    "padded to the limit": CLEAN + "#\n" * (MIB // 2 - len(CLEAN)),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_means_the_same_however_it_was_saved(how):
    assert meaning(SAVED[how]) == meaning(CLEAN)


def test_the_clean_file_means_what_it_says():
    (view,), _, _ = meaning(CLEAN)
    assert (view.name, view.gpus, view.rdma.link_layer, view.failover) == (
        "a",
        ("0", "1"),
        ("InfiniBand",),
        True,
    )
    assert view.match.annotations == {"team": ("ml-*",)}


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("0000:01:00.0", "0000:01:00.0"),  # YAML 1.1 reads 60.0
        ("18:00.0", "0000:18:00.0"),
        ("'0000:3B:00.1'", "0000:3b:00.1"),
        ("00000000:C1:00.0", "0000:c1:00.0"),
        ("0000000A:00:00.0", "000a:00:00.0"),
        ("10000:1e:1f.7", "10000:1e:1f.7"),
    ],
)
@pytest.mark.parametrize("key", ["gpus", "rdma", "nvswitches"])
def test_addresses(key, typed, address):
    for value in (typed, f"[{typed}]"):
        assert getattr(parse(f"views:\n- name: a\n  {key}: {value}").views[0], key) == (address,)


def test_a_gpu_can_be_named_as_the_reports_print_it():
    assert one_view("gpus: [GPU1, gpu12]").views[0].gpus == ("1", "12")


def test_values_keep_their_spelling():
    policy = parse("""
        classify: {gpu: [1e10:0010, 0x1BCF:0x1c, 1234:11]}
        views:
          - name: 007
            match: {labels: {release: 1.10, 1e3: true, note: "a, b\u00a0\u201cc\u201d", blank: ""}}
          - name: "[bold]<Zo\u00eb> \U0001f469\u200d\U0001f4bb"
    """)
    assert policy.extra_gpus == {(0x1E10, 0x10), (0x1BCF, 0x1C), (0x1234, 0x11)}
    assert [view.name for view in policy.views] == ["007", "[bold]<Zo\u00eb> \U0001f469\u200d\U0001f4bb"]
    assert policy.views[0].match.labels == {
        "release": ("1.10",),
        "1e3": ("true",),
        "note": ("a, b\u00a0\u201cc\u201d",),
        "blank": ("",),
    }


@pytest.mark.parametrize("typed", ["0x8012", "0x0012", "32786", "0X12"])
def test_a_pkey_is_its_partition(typed):
    assert one_view(f"rdma: {{pkey: {typed}}}").views[0].rdma.pkey == (0x12,)


def test_anchors_and_merge_keys():
    policy = parse("""
        views:
          - &first {name: a, gpus: &pair [0, 1], rdma: nearest}
          - &second {name: b, gpus: *pair, rdma: all, umad: true}
          - name: c
            <<: [*first, *second]
            gpus: 2
    """)
    assert [(v.name, v.gpus, v.rdma, v.umad) for v in policy.views[1:]] == [
        ("b", ("0", "1"), "all", True),
        ("c", ("2",), "nearest", True),
    ]
    assert policy.where("views", 2, "rdma") == "policy.yaml:2"
    assert policy.where("views", 2, "gpus") == "policy.yaml:6"


def test_a_mistake_gives_file_line_key_allowed_values_and_near_match():
    assert refusal("# mine\n\n" + CLEAN.replace("InfiniBand", "Infinband")) == (
        "policy.yaml:9: views[0].rdma.link_layer: 'Infinband' is not allowed; "
        "allowed: InfiniBand, Ethernet, Unknown; did you mean 'InfiniBand'?"
    )


VIEW = "views:\n  - name: a\n    "


@pytest.mark.parametrize(
    ("text", "line", "parts"),
    [
        (
            "version: 1\nveiws: []",
            2,
            ["veiws: unknown key; allowed: version, audit, limit,", "mean 'views'?"],
        ),
        (VIEW + "GPU: 1", 3, ["views[0].GPU: unknown key", "mean 'gpus'?"]),
        (VIEW + "rdma:\n      link-layer: IB", 4, ["rdma.link-layer: unknown key", "mean 'link_layer'?"]),
        (VIEW + "gpus: {vf: true}", 3, ["unknown key; allowed: numa, exclude, from"]),
        (VIEW + "rdma: {nearest:1}", 3, ["a space must follow the colon"]),
        (VIEW + "rdma: neerest", 3, ["views[0].rdma: 'neerest'", "mean 'nearest'?"]),
        (VIEW + "rdma: nearest.", 3, ["views[0].rdma: 'nearest.'", "mean 'nearest'?"]),
        (VIEW + "rdma: {exclude: mlx5_0.}", 3, ["'mlx5_0.' is not allowed"]),
        (VIEW + "rdma: no", 3, ["mean 'none'?"]),
        (VIEW + "rdma: [nearest, mlx5_0]", 3, ["'nearest' must stand alone"]),
        (VIEW + "rdma: {nearest: 0}", 3, ["rdma.nearest: '0'", "from 1"]),
        (VIEW + "rdma: {pkey: 8001}", 3, ["decimal or hex; write 0x8001 or 0x1f41"]),
        (VIEW + "rdma: {from: flux}", 3, ["allowed: slurm, access, env, nhd"]),
        (VIEW + "rdma: *mlx", 3, ["must be in quotes"]),
        (VIEW + "rdma: [*]", 3, ["must be in quotes"]),
        (VIEW + "rdma: !mlx5_0", 3, ["use `exclude`"]),
        (VIEW + "gpus: slurm", 3, ["write {from: slurm}"]),
        (VIEW + "gpus:\n      - 0\n      - 18:00", 5, ["gpus[1]: '18:00'", "a PCI address"]),
        (VIEW + "gpus:\n      - numa: 0", 4, ["a filter cannot be an item"]),
        (VIEW + "gpus: -1", 3, ["'-1' is not allowed"]),
        (VIEW + "gpus: 3-1", 3, ["'3-1' is not allowed"]),
        (VIEW + "gpus:", 3, ["gpus: has no value; allowed: granted, all, none"]),
        (VIEW + "match:", 3, ["match: has no value"]),
        (VIEW + "match: {labels: {app: }}", 3, ["match.labels.app: has no value"]),
        (VIEW + "match: {labels: app=x}", 3, ["`key: glob` pairs"]),
        (VIEW + "match:\n      namespace: \u201cml", 4, ["curly quote"]),
        (VIEW + "umad: ture", 3, ["mean 'true'?"]),
        (VIEW + "gpus: 0\n    gpus: 1", 4, ["'gpus' is repeated from line 3"]),
        (VIEW + "gpus: 0\n  - name: a", 4, ["already names the view at policy.yaml:2"]),
        (VIEW + "skip: true", 3, ["needs `match`"]),
        (VIEW + "skip: true\n    match: {}\n    gpus: all", 5, ["gpus: has no effect"]),
        (VIEW + "grant: true\n    gpus: {from: env}", 4, ["gpus.from: a view with `grant: true`"]),
        (VIEW + "grant: true\n    match: {labels: {a: b}}", 4, ["allowed: namespace, privileged"]),
        (VIEW + "grant: true\n    match: {annotations: {a: b}}", 4, ["what a workload writes"]),
        (VIEW + "gpus: [0, 1\n    rdma: all", 4, ["opens on line 3"]),
        (VIEW + "gpus: 0\n     rdma: all", 4, ["check the indentation"]),
        (VIEW + "gpus 0\n    rdma: all", 3, ["needs ': '"]),
        (VIEW + "gpus: {{ gpus }}", 3, ["template"]),
        (VIEW + "<<: 1", 3, ["<< takes a mapping"]),
        (VIEW + "gpus: \0", 3, ["U+0000"]),
        ("views: [{name: a/b, grant: true}]", 1, ["cannot name a CDI device"]),
        ('views: [{name: "a\\nb"}]', 1, ["line break"]),
        ("views:\n  - gpus: 0", 2, ["views[0].name: is missing"]),
        ("views:\n  a:\n    gpus: 0", 1, ["each starting `- name: ...`"]),
        ("views:\n\t- name: a", 2, ["a tab indents"]),
        ("limit: {match: {}}", 1, ["limit.match: unknown key"]),
        ("classify: {gpu: 1e10}", 1, ["'1e10'", "vendor:device"]),
        ("later: x\nversion: 2", 2, ["version: '2'", "needs a newer vsysfs"]),
        ("version: 1\n---\nversion: 1", 3, ["second document"]),
        ("```yaml\nversion: 1\n```", 1, ["code fence"]),
        ("- name: a", 1, ["a list is not allowed", "version, audit, limit, views"]),
        ("# nothing\n", 1, ["is empty"]),
        ("views: &a [*a]", 1, ["no anchor 'a'"]),
        (CLEAN.encode("cp1252"), 3, ["not UTF-8"]),
    ],
)
def test_mistakes(text, line, parts):
    message = refusal(text)
    assert message.startswith(f"policy.yaml:{line}: ")
    for part in parts:
        assert part in message


PAST_A_LIMIT = {
    "size": (CLEAN + "#" * MIB, "larger than 1 MiB"),
    "alias bomb": (
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(40)),
        "more than 10,000 keys and values",
    ),
    "merge bomb": (
        "a0: &a0 {x: y}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40)),
        "counting what aliases repeat",
    ),
    "long text repeated": (f"a: &a {'x' * 20000}\nb: [{'*a,' * 100}]", "larger than 1 MiB, counting"),
    "depth": ("- " * 10000, "nested more than 16"),
    "values": ("a: [" + "0," * 20000 + "]", "more than 10,000 keys and values"),
    "lines": ("%A\n" * 20000, "more than 10,000 lines"),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_limits(what):
    text, expected = PAST_A_LIMIT[what]
    assert expected in refusal(text)


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/dev/zero", "larger than 1 MiB"), ("/", "Is a directory"), ("/no/such.yaml", "No such file")],
)
def test_a_path_that_holds_no_policy(path, expected):
    with pytest.raises(BadInput, match=expected):
        load_policy(Path(path))


def test_no_damage_gives_anything_but_a_policy_or_one_line():
    rng = random.Random(1)
    pieces = [*"[]{}:,-&*!|>'\"#%?\n\t \\", "~", ": ", "- ", "<<: ", "&a ", "*a", "\u201c", "\x85", "---\n"]
    refused = 0
    for _ in range(400):
        text = CLEAN
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 6]) :]
        try:
            meaning(text)
        except BadInput as error:
            refused += 1
            assert str(error).startswith("policy.yaml:") and len(str(error).splitlines()) == 1, text
    assert 200 < refused < 400


def test_commas_part_namespaces_but_not_a_labels_glob():
    match = parse("views: [{name: a, match: {namespace: 'a, b', labels: {team: 'a, b'}}}]").views[0].match
    assert (match.namespace, match.labels) == (("a", "b"), {"team": ("a, b",)})
