from quotad.cli.main import main

main()
