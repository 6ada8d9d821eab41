from vsysfs.cli.main import main

main()
