from shardgen.cli.main import main

main(prog_name="shardgen")
