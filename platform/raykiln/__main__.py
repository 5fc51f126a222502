from raykiln.cli.app import main

main()
