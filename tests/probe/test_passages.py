"""Which text a probe scores."""

import json

from lengthgen.probe.passages import select
from tests.support.probes import BYTE_TOKENS, random_document
from tests.support.tiny_models import byte_tokenizer


def test_passages_depend_on_contents_alone_and_screening_gets_other_documents(texts, tmp_path):
    lines = [json.dumps({"text": random_document(seed)}) for seed in (7, 6, 5, 4, 3, 2, 1, 0)]
    (tmp_path / "all.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    for wanted in (3, 6, 20):
        splits = [select(str(path), "text", BYTE_TOKENS, 200, wanted).split(wanted, True) for path in (texts, tmp_path)]
        assert [[p.digest for p in part] for part in splits[0]] == [[p.digest for p in part] for part in splits[1]]
        sources = [
            {next(n for n in range(8) if byte_tokenizer().decode(p.tokens) in random_document(n)) for p in part}
            for part in splits[0]
        ]
        assert [len(part) for part in splits[0]] == [wanted, 2]
        assert not sources[0] & sources[1]
