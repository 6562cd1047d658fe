"""CI tells tests apart by their class and name, so both suite and spec are in the class."""

from xml.etree import ElementTree

from tests.support import InFolder, own_spec, save, scripted_suite


class ClassNames(InFolder):
    def test_two_suites_with_the_same_specs_and_cases_share_no_test(self):
        for name in ("bank", "shop"):
            suite = scripted_suite({"equals": "card"}, "card")
            suite |= {"id": name, "specs": [own_spec(), own_spec(id="v2")]}
            self.cli(0, "run", save(suite), "--junit", "junit.xml")
            tests = ElementTree.parse("junit.xml").iter("testcase")
            classes = {test.get("classname") for test in tests}
            self.assertEqual({each.partition(".")[0] for each in classes}, {name})
            self.assertLessEqual({f"{name}.v1", f"{name}.v2"}, classes)
