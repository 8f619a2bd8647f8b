from modelbay.cli import main

main()
