from polysched.codegen.c.long_lines import WIDTH, wrapped


def test_a_line_breaks_at_its_loosest_operators_and_keeps_its_tokens():
    line = "  if (" + " && ".join(f"a[8192 * row + {n}] >= b[column - {n}]" for n in range(9)) + ") {"
    parts = list(wrapped(line))
    assert " ".join(parts).split() == line.split()
    assert max(map(len, parts)) <= WIDTH and all(part.endswith("&&") for part in parts[:-1])


def test_users_literals_and_comments_stay_whole():
    for line in 'printf("' + "one, two, " * 20 + '");', "x = 1; // " + "a + b, " * 30:
        assert list(wrapped(line)) == [line]
