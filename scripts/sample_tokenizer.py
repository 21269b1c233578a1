"""Trains the tokenizer "sample:python" on the modules that are too short to be in that corpus.

python scripts/sample_tokenizer.py FILE

The packaged one was made under Python 3.11. Stored studies rest on it, so it is never replaced.
"""

import sys

from tokenizers import ByteLevelBPETokenizer

from lengthgen.data.documents import python_modules

tokenizer = ByteLevelBPETokenizer()
texts = [file.read_text("utf-8") for file in python_modules(long=False)]
tokenizer.train_from_iterator(texts, vocab_size=1024, show_progress=False)
tokenizer.save(sys.argv[1], pretty=False)
