from fedpace.cli import main

main()
