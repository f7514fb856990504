from edgeward_agent.commands.main import main

main()
