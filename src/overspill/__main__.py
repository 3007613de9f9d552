from overspill.cli import main

main()
