from tfio.cli import main

main()
