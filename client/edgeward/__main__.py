from edgeward.commands.main import main

main()
