from django.db import connection


def by_query(subject):
    with connection.cursor() as cursor:
        cursor.execute("SELECT '100/min'")
        return cursor.fetchone()[0]
