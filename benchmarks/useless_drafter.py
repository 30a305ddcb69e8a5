"""Write a drafter that costs as much as the default one and is never right: its shape, with random weights.

python benchmarks/useless_drafter.py FOLDER
"""

import sys

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from foredraft.cluster.config import DEFAULT_DRAFTER

if __name__ == "__main__":
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DEFAULT_DRAFTER)).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained(DEFAULT_DRAFTER).save_pretrained(sys.argv[1])
