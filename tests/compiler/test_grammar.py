from krn.dsl import tables


def test_the_stored_tables_are_those_of_the_grammar():
    assert tables.stored() == tables.generate(), "run `python -m krn.dsl.tables`"
