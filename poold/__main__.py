from poold.cli import main

main(prog_name="poold")
