"""Validate a submission, upload it to Kaggle and print its score: python submit.py FILE.csv -m MESSAGE"""

from riva_kit.cli import submit_main

if __name__ == "__main__":
    submit_main()
