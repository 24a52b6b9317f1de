"""One round of training on stored rollouts.

accelerate launch recipes/martingale.py --config recipes/smollm2-135m/lora.yaml --dataset_name rollouts.jsonl
"""

from martingale_trl.train import main

if __name__ == "__main__":
    main()
