"""A project's own tests, which together go over the site's limit and the login guard's."""

from django.test import TestCase
from django.urls import reverse


class SiteTests(TestCase):
    def browse_and_mistype(self):
        for _ in range(20):
            self.assertEqual(self.client.get("/health/").status_code, 200)
        answer = self.client.post(reverse("admin:login"), {"username": "ada", "password": "wrong"})
        self.assertEqual(answer.status_code, 200)


for number in range(20):
    setattr(SiteTests, f"test_{number}", SiteTests.browse_and_mistype)
