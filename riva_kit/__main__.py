from riva_kit.cli import main

main()
